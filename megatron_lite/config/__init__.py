"""Frozen dataclasses, from which flags, YAML keys and --help are all derived."""
