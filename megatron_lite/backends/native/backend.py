"""Our decoder as a backend. Only the methods that need weights import torch."""

import logging
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.backends.interface import Backend, LoadOptions
from megatron_lite.config.checks import DECODER_RULES
from megatron_lite.config.pipeline_split import multi_token_stage
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.families.registry import check_tokenizer, write_config
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.exporting import ExportOptions
from megatron_lite.formats.hf.continued import continued_model_config
from megatron_lite.formats.megatron.source import MegatronSource
from megatron_lite.formats.source import HubDetails, ModelSource, with_rows_for_new_tokens
from megatron_lite.model.decoder_spec import VOCABULARY_TENSORS, count_parameters
from megatron_lite.model.fp8_spec import fp8_layers
from megatron_lite.model.spec import TensorSpec
from megatron_lite.model.stage_costs import stage_costs
from megatron_lite.model.stages import stage_layers
from megatron_lite.runtime.boxes import Box
from megatron_lite.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from megatron_lite.backends.language_model import LanguageModel
    from megatron_lite.model.decoder import Decoder
    from megatron_lite.parallel.mesh import Mesh

logger = logging.getLogger(__name__)


def _faults(config: TrainConfig) -> Iterator[str]:
    yield from DECODER_RULES.faults(config)
    tuning = config.finetuning
    if tuning.lora_rank or tuning.quantize:
        yield (
            "--lora-rank and --quantize need --hf-model as the only start: no --load, and a new "
            "--save. Convert a checkpoint with --to hf first."
        )


class NativeBackend(Backend):
    rules = replace(DECODER_RULES, faults=_faults)
    has_block_specs = has_static_shapes = has_our_tensor_names = True

    def __init__(self, source: ModelSource | None, details: HubDetails | None = None) -> None:
        """`details` are those of a model with random weights, which has no source."""
        self._source, self._details = source, details or HubDetails()
        self._specs: dict[str, TensorSpec] = {}  # of the part that was built

    def fit(self, stored: ModelConfig, given: Mapping[str, Any], seq_length: int) -> ModelConfig:
        return continued_model_config(stored, given, seq_length)

    def parameter_counts(self, config: TrainConfig, stage: int | None = None) -> tuple[int, int]:
        size = count_parameters(config.model) if stage is None else stage_costs(config)[stage].size
        return round(size), round(size)

    def check_export(self, model: ModelConfig, tokenizer: Tokenizer | None = None) -> None:
        family = write_config(model, self.hub_details().family)["model_type"]
        if tokenizer is not None:
            check_tokenizer(tokenizer, family)

    def build(
        self,
        config: TrainConfig,
        mesh: "Mesh",
        dtype: "torch.dtype",
        tokenizer: Tokenizer | None,
        special_ids: Collection[int],
    ) -> "Decoder":
        from megatron_lite.model.decoder import Decoder
        from megatron_lite.model.expert_parallel import apply_expert_parallelism
        from megatron_lite.model.kernels.linear import use_fp8
        from megatron_lite.model.tensor_parallel import apply_tensor_parallelism
        from megatron_lite.model.token_loss import chosen_losses

        if self._source is not None:
            self._source.fetch()
        stages = stage_layers(config)
        if len(stages) > 1:
            logger.info("Layers by pipeline stage: %s", ", ".join(str(len(s)) for s in stages))
        model = Decoder(
            config.model,
            stages[mesh.pipeline.rank :: mesh.pipeline.size],
            with_embedding=mesh.is_first_stage,
            with_head=mesh.is_last_stage,
            with_multi_token=multi_token_stage(config) % mesh.pipeline.size == mesh.pipeline.rank,
            own_losses=chosen_losses(config.optimizer.loss_terms, config.model),
        )
        for index, layer in model.layers.items():
            use_fp8(
                layer, config.precision.fp8_format if int(index) in fp8_layers(config) else None
            )
        apply_expert_parallelism(model, mesh)
        apply_tensor_parallelism(
            model, mesh.tensor, mesh.context, config.parallel.sequence_parallel
        )
        self._specs = model.specs
        return model

    def starting_weight(self, config: TrainConfig, name: str, box: Box) -> "torch.Tensor":
        from megatron_lite.model.initial_weights import initial_weight

        if self._source is None:
            return initial_weight(self._specs[name], config.batch.seed, name, box)
        if name in VOCABULARY_TENSORS:
            return with_rows_for_new_tokens(self._source, name, box)
        return self._source.read(name, box)

    def hub_details(self) -> HubDetails:
        return self._source.hub_details() if self._source else self._details

    def recorded_flags(self) -> Mapping[str, Any] | None:
        if isinstance(self._source, Checkpoint):
            return self._source.config
        return self._source.args if isinstance(self._source, MegatronSource) else None

    def places_read(self) -> list[str]:
        return [self._source.description] if self._source else []

    def as_decoder(self) -> ModelSource:
        assert self._source is not None
        return self._source

    def export_hf(self, output: Path, options: ExportOptions) -> list[str]:
        from megatron_lite.formats.hf.export import export_hf

        return export_hf(self.as_decoder(), output, options)

    def load(self, options: LoadOptions) -> "LanguageModel":
        from megatron_lite.backends.native.inference import load_decoder

        return load_decoder(self.as_decoder(), options)
