"""From a run's flags to its streams of samples: indexed files, raw text or fine-tuning examples."""

from megatron_lite.datasets.listing import Listing
from megatron_lite.datasets.packing import ExampleFacts
from megatron_lite.datasets.streams import (
    Datasets,
    names_training_data,
    open_datasets,
    tokens_needed,
)

__all__ = [
    "Datasets",
    "ExampleFacts",
    "Listing",
    "names_training_data",
    "open_datasets",
    "tokens_needed",
]
