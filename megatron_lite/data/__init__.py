"""Indexed files to batches. Imports neither torch nor DeepSpeed."""
