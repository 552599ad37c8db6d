"""From a run's flags to its streams of samples: indexed files, raw text or fine-tuning examples."""

from megatron_lite.training.datasets.streams import (
    Datasets,
    names_training_data,
    open_datasets,
    tokens_needed,
)

__all__ = ["Datasets", "names_training_data", "open_datasets", "tokens_needed"]
