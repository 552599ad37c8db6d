"""What a run reports: `reporter` asks the ranks, `metrics` feeds `sinks/`, and `plot` draws it."""
