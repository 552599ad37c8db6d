"""The options, as frozen dataclasses."""
