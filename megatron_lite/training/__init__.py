"""The training loop and what surrounds it: preparation, metrics, stopping, planning."""
