"""What a run would take, worked out without torch: the answer to --dry-run."""

from megatron_lite.planner.report import describe_plan, describe_stages

__all__ = ["describe_plan", "describe_stages"]
