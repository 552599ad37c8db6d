"""The loop, and what it does between steps: reporting, validating and saving."""
