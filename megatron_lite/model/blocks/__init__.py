"""The decoder's blocks, written for one device. Each has a spec beside it, which needs no torch."""
