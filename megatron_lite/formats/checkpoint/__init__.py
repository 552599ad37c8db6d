"""Our own checkpoint format: write, verify, find, prune."""
