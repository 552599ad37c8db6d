"""A training job: its plan, its start, its steps, its folder and its end."""
