"""Errors, atomic files, locks, the launch environment and tracing."""
