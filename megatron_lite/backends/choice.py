"""The one place that decides which backend a model gets."""

import logging
from dataclasses import replace
from typing import Any

from megatron_lite.backends.interface import Backend
from megatron_lite.backends.lora import LoraBackend
from megatron_lite.backends.native.backend import NativeBackend
from megatron_lite.backends.transformers.backend import TransformersBackend
from megatron_lite.backends.transformers.source import TransformersSource
from megatron_lite.config.layout import data_parallel_only
from megatron_lite.config.train import TrainConfig
from megatron_lite.families.registry import NoNativeForm
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.hf.source import HfSource
from megatron_lite.formats.source import ModelSource
from megatron_lite.formats.sources import open_source

logger = logging.getLogger(__name__)


def open_model(location: str, trust_remote_code: bool, **options: Any) -> ModelSource:
    """As `open_source` with these options, but what our decoder cannot hold is transformers'."""
    try:
        return open_source(location, **options)
    except NoNativeForm as reason:
        return TransformersSource(location, trust_remote_code, reason)


def open_for_inference(location: str, trust_remote_code: bool, **options: Any) -> ModelSource:
    """transformers can leave fp8 weights as they are, in half the memory that we would need."""
    source = open_model(location, trust_remote_code, **options)
    if isinstance(source, HfSource) and source.fp8_block:
        return TransformersSource(location, trust_remote_code)
    return source


def open_hf_model(location: str, config: TrainConfig) -> ModelSource:
    """For a run. peft says what LoRA trains, so that starts from a transformers model."""
    trust = config.tokenizer.trust_remote_code
    if config.finetuning.lora_rank or config.finetuning.quantize:
        return TransformersSource(location, trust)
    return open_model(location, trust)


def backend_for(source: ModelSource | None) -> Backend:
    """None stands for random weights."""
    if isinstance(source, TransformersSource) or (
        isinstance(source, Checkpoint) and not source.manifest.native
    ):
        return TransformersBackend(source)
    return NativeBackend(source)


def prepare_backend(backend: Backend, config: TrainConfig) -> Backend:
    """The one that trains `backend`'s model in this run. LoRA goes to our decoder if it can."""
    if isinstance(backend, TransformersBackend) and config.finetuning.lora_rank:
        try:
            (native := LoraBackend(backend.source)).prepare(config)
            return native
        except NoNativeForm as error:
            reason = str(error)
        logger.info("LoRA runs in transformers, with data parallelism only: %s", reason)
        backend.rules = replace(
            backend.rules,
            split_faults=lambda run: (f"{fault} {reason}" for fault in data_parallel_only(run)),
        )
    backend.prepare(config)
    return backend
