"""What a run reports: `metrics` feeds `sinks/`, and `plot` draws it."""
