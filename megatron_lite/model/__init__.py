"""The decoder: its blocks, their specs, its loss terms, and what is applied to it from outside."""
