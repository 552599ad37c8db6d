"""Raw files to indexed files. Imports neither torch nor DeepSpeed."""
