"""What a run would take, worked out without torch: the answer to --dry-run."""

from megatron_lite.training.planner.report import describe_plan

__all__ = ["describe_plan"]
