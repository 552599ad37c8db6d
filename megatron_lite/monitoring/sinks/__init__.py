"""The places that TrainingMetrics writes to."""
