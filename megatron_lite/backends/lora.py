"""LoRA, trained on our decoder wherever that can hold the base and its adapters.

peft still says which tensors there are and what they are called. So checkpoints, exports and
inference are those of any other transformers model with adapters.
"""

import dataclasses
import logging
import re
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING

from megatron_lite.backends.native.backend import NativeBackend
from megatron_lite.backends.transformers import loading
from megatron_lite.backends.transformers.backend import TransformersBackend
from megatron_lite.backends.transformers.source import check_names
from megatron_lite.config.checks import ModelRules
from megatron_lite.config.experts import expert_faults
from megatron_lite.config.layout import data_parallel_only, decoder_split_faults
from megatron_lite.config.options import override
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.families.multimodal import text_name
from megatron_lite.families.names import hf_tensors
from megatron_lite.families.registry import NoNativeForm
from megatron_lite.formats.hf.source import HfSource
from megatron_lite.model.decoder_spec import OUTPUT_MATRIX, WORD_EMBEDDING
from megatron_lite.runtime.boxes import Box, slices
from megatron_lite.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from megatron_lite.model.lora import Target
    from megatron_lite.model.trainable import TrainableModel
    from megatron_lite.parallel.mesh import Mesh

logger = logging.getLogger(__name__)

# The options of a mixture that a LoRA run states, as they change no frozen weight.
_BALANCING = (
    "num_experts",
    "moe_router_load_balancing_type",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
)
_FACTOR = re.compile(r"base_model\.model\.(.*)\.lora_[AB]\.default\.weight")
_TOKEN_ROWS = re.compile(r"base_model\.model\.(.*)\.token_adapter\.trainable_tokens_delta\.default")


class LoraBackend(TransformersBackend):
    """Without --lora-rank it adds nothing."""

    _base: HfSource | None = None  # None where transformers has to run the model

    def prepare(self, config: TrainConfig) -> None:
        unset = {name: getattr(ModelConfig, name) for name in _BALANCING}
        super().prepare(override(config, **unset))
        if config.finetuning.lora_rank:
            self.rules = ModelRules(faults=self._faults, split_faults=self._split_faults)
            try:
                self._open_base(config)
            except NoNativeForm as reason:
                self._misfit = str(reason)
                logger.info("LoRA runs in transformers, with data parallelism only: %s", reason)
        if self._base is None:  # Then it cannot take those flags either.
            self._check_model(config, self._stated)

    def _open_base(self, config: TrainConfig) -> None:
        if config.finetuning.quantize:
            raise NoNativeForm("--quantize needs transformers' layers.")
        base = HfSource(self._recipe.location, self._recipe.revision)
        self._targets = _find_targets(base, self._trained_shapes)
        self._base, self.has_static_shapes = base, True
        if self._checkpoint is None or "moe_aux_loss_coeff" not in self._checkpoint.config:
            balancing = {name: getattr(base.model_config, name) for name in _BALANCING}
            self._source.model_config = override(self._source.model_config, **balancing)

    def check_given(self, names: Collection[str]) -> None:
        if self._base is None:
            super().check_given(names)

    def _faults(self, config: TrainConfig) -> Iterator[str]:
        if self._base is None:
            return
        if config.model.num_experts != self._base.model_config.num_experts:
            yield f"--num-experts cannot change {self._name}. Leave the flag out."
        yield from expert_faults(self.as_built(config).model)

    def _split_faults(self, config: TrainConfig) -> Iterator[str]:
        if self._base is None:
            yield from (f"{fault} {self._misfit}" for fault in data_parallel_only(config))
        else:
            yield from decoder_split_faults(self.as_built(config))

    def as_built(self, config: TrainConfig) -> TrainConfig:
        if self._base is None:
            return config
        free = ("hidden_dropout", "attention_dropout", "make_vocab_size_divisible_by", "vocab_size")
        model = override(
            self._base.model_config,
            **{name: getattr(config.model, name) for name in free + _BALANCING},
            mtp_num_layers=0,  # transformers, which loads the adapters, has no such layers.
        )
        return dataclasses.replace(config, model=model)

    def parameter_counts(self, config: TrainConfig, stage: int | None = None) -> tuple[int, int]:
        size, trained = super().parameter_counts(config)
        if self._base is None or stage is None:
            return size, trained
        size = NativeBackend(self._base).parameter_counts(self.as_built(config), stage)[0]
        return size, trained // config.parallel.pipeline_model_parallel_size

    def build(
        self,
        config: TrainConfig,
        mesh: "Mesh",
        dtype: "torch.dtype",
        tokenizer: Tokenizer | None,
        special_ids: Collection[int],
    ) -> "TrainableModel":
        if (base := self._base) is None:
            return super().build(config, mesh, dtype, tokenizer, special_ids)
        import torch

        from megatron_lite.model.lora import LoraPlan, add_adapters

        self._recipe = self._fitted(config, tokenizer)
        self._decoder = NativeBackend(base)
        model = self._decoder.build(self.as_built(config), mesh, dtype, tokenizer, special_ids)
        tables = [WORD_EMBEDDING] if base.model_config.tied else [WORD_EMBEDDING, OUTPUT_MATRIX]
        self._choose_tokens(map(base.weight, tables), config, tokenizer, special_ids)
        skeleton = self._with_adapters(loading.load_skeleton(self._recipe, self._trust), 0)
        trained = {name: p for name, p in skeleton.named_parameters() if p.requires_grad}
        if self._checkpoint is not None:
            check_names(self._checkpoint, trained)

        for name, buffer in model.buffers_to_save().items():  # frozen, like the weights
            torch.utils.swap_tensors(buffer, base.weight(name).to(mesh.device, buffer.dtype))
        matches = filter(None, map(_TOKEN_ROWS.match, trained))
        rows = {f"{text_name(found[1])}.weight": found[0] for found in matches}
        homes = {table: base.family.names.locate(table, base.model_config)[0] for table in tables}
        token_rows = {table: rows[home] for table, home in homes.items() if rows}
        self._tables = {name: table for table, name in token_rows.items()}
        if rows:
            token_rows.setdefault(OUTPUT_MATRIX, token_rows[WORD_EMBEDDING])
        lora, tokens = self._recipe.lora or {}, self._recipe.new_tokens
        scale = lora["lora_alpha"] / lora["r"]
        plan = LoraPlan(lora["r"], scale, lora["lora_dropout"], self._targets, tokens, token_rows)
        self._specs = model.specs
        return add_adapters(model, plan, mesh.device)

    def starting_weight(self, config: TrainConfig, name: str, box: Box) -> "torch.Tensor":
        import torch

        from megatron_lite.model.initial_weights import initial_weight

        if self._base is None or (self._checkpoint and name in self._checkpoint.manifest.shapes):
            return super().starting_weight(config, name, box)
        if _FACTOR.match(name):
            return initial_weight(self._specs[name], config.batch.seed, name, box)
        if name not in self._tables:
            return self._decoder.starting_weight(config, name, box)
        boxes = [(range(token, token + 1), box[1]) for token in self._recipe.new_tokens]
        rows = [self._decoder.starting_weight(config, self._tables[name], row) for row in boxes]
        return torch.cat([row.float() for row in rows])[slices(box[:1])]


def _find_targets(base: HfSource, trained: Mapping[str, tuple[int, ...]]) -> list["Target"]:
    """Our matrices for each of peft's adapters."""
    from megatron_lite.model.decoder import Decoder
    from megatron_lite.model.lora import Target, linear_layers

    stored = hf_tensors(base.family.names, base.model_config)
    layers, targets = linear_layers(Decoder(base.model_config)), []
    for name in (name for name in trained if ".lora_B." not in name):
        if _TOKEN_ROWS.match(name):
            continue
        found = _FACTOR.match(name)
        held = stored.get(f"{text_name(found[1])}.weight") if found else None
        holders = {layers.get(ours) for ours in held.rows} if held else {None}
        if held is None or None in holders or len(holders) > 1:
            module = name.removeprefix("base_model.model.").split(".lora_")[0]
            raise NoNativeForm(
                f"Our decoder adapts the linear layers of attention and of the MLP, not {module}. "
                "To use it, name those in --lora-target-modules, such as q_proj v_proj."
            )
        rows, start, group = {}, 0, sum(held.rows.values()) // held.groups
        for ours, count in held.rows.items():  # Within each group, the matrices take turns.
            each = count // held.groups
            rows[ours] = [start + row // each * group + row % each for row in range(count)]
            start += each
        targets.append(Target(name, name.replace(".lora_A.", ".lora_B."), rows))
    return targets
