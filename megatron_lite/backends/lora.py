"""LoRA on our decoder.

peft still says which tensors there are and what they are called. So checkpoints, exports and
inference are those of any other transformers model with adapters.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

from megatron_lite.backends.native.backend import NativeBackend
from megatron_lite.backends.transformers.backend import TransformersBackend
from megatron_lite.backends.transformers.source import check_names
from megatron_lite.config.checks import ModelRules
from megatron_lite.config.experts import expert_faults
from megatron_lite.config.layout import decoder_split_faults
from megatron_lite.config.options import override
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.families.multimodal import text_name
from megatron_lite.families.names import HfTensor, hf_tensors
from megatron_lite.families.registry import NoNativeForm
from megatron_lite.formats.hf.source import HfSource
from megatron_lite.formats.hf.spellings import plain_name
from megatron_lite.model.decoder_spec import OUTPUT_MATRIX, WORD_EMBEDDING
from megatron_lite.runtime.boxes import Box, shape_of, slices
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from megatron_lite.model.lora import Target
    from megatron_lite.model.trainable import TrainableModel
    from megatron_lite.parallel.mesh import Mesh

# The options of a mixture that a LoRA run states, as they change no frozen weight.
_BALANCING = (
    "num_experts",
    "moe_router_load_balancing_type",
    "moe_aux_loss_coeff",
    "moe_z_loss_coeff",
)


class LoraBackend(TransformersBackend):
    """`prepare` raises NoNativeForm if our decoder cannot hold the base and its adapters."""

    has_static_shapes = True

    def prepare(self, config: TrainConfig) -> None:
        if config.finetuning.quantize:
            raise NoNativeForm("--quantize needs transformers' layers.")
        self._base = base = HfSource(self._stored.location, self._stored.revision)
        self._decoder = NativeBackend(base)
        super().prepare(override(config, **{n: getattr(ModelConfig, n) for n in _BALANCING}))
        self._targets = _find_targets(base, self._skeleton)
        self._tables = [WORD_EMBEDDING, *[OUTPUT_MATRIX] * (not base.model_config.tied)]
        self.rules = ModelRules(
            faults=self._faults, split_faults=lambda run: decoder_split_faults(self.as_built(run))
        )
        if self._checkpoint is None or self._checkpoint.manifest.version == 1:
            # A run that transformers began gains no loss that transformers does not know.
            names = _BALANCING if self._balance or not self._checkpoint else ("num_experts",)
            balancing = {name: getattr(base.model_config, name) for name in names}
            self.source.model_config = override(self.source.model_config, **balancing)

    def check_given(self, names: Collection[str]) -> None:
        """Our decoder takes the flags for balancing."""

    def _faults(self, config: TrainConfig) -> Iterator[str]:
        if config.model.num_experts != self._base.model_config.num_experts:
            yield f"--num-experts cannot change {self._name}. Leave the flag out."
        yield from expert_faults(self.as_built(config).model)

    def as_built(self, config: TrainConfig) -> TrainConfig:
        free = ("hidden_dropout", "attention_dropout", "make_vocab_size_divisible_by", "vocab_size")
        model = override(
            self._base.model_config,
            **{name: getattr(config.model, name) for name in free + _BALANCING},
            mtp_num_layers=0,  # transformers, which loads the adapters, has no such layers.
            moe_router_bias_update_rate=0.0,  # An adapter's files could not hold the bias.
        )
        return dataclasses.replace(config, model=model)

    def parameter_counts(self, config: TrainConfig, stage: int | None = None) -> tuple[int, int]:
        size, trained = super().parameter_counts(config)
        if stage is None:
            return size, trained
        size = self._decoder.parameter_counts(self.as_built(config), stage)[0]
        return size, trained // config.parallel.pipeline_model_parallel_size

    def read_share(
        self,
        config: TrainConfig,
        mesh: "Mesh",
        tokenizer: Tokenizer | None,
        special_ids: Collection[int],
    ) -> list["torch.Tensor"]:
        """Of the vocabulary's tables: to find untrained tokens, and the mean for new rows."""
        from megatron_lite.backends.transformers.token_rows import survey

        stored = self._base.model_config
        self._record = self._fitted(config, tokenizer)
        self._candidates = found = self._token_candidates(config, tokenizer, special_ids)
        self._surveys = {}
        if found is None:
            return []
        for table in self._tables:
            read = functools.partial(self._stored_rows, table)
            self._surveys[table] = survey(read, stored.vocab_size, found.used, mesh)
        return [part for parts in self._surveys.values() for part in parts]

    def _stored_rows(self, table: str, rows: slice) -> "torch.Tensor":
        width = self._base.model_config.hidden_size
        return self._base.read(table, (range(rows.start, rows.stop), range(width)))

    def build(
        self,
        config: TrainConfig,
        mesh: "Mesh",
        dtype: "torch.dtype",
        tokenizer: Tokenizer | None,
        special_ids: Collection[int],
    ) -> "TrainableModel":
        import torch

        from megatron_lite.model.lora import LoraPlan, add_adapters

        model = self._decoder.build(self.as_built(config), mesh, dtype, tokenizer, special_ids)
        for name, buffer in model.buffers_to_save().items():  # frozen, like the weights
            torch.utils.swap_tensors(buffer, self._base.weight(name).to(mesh.device, buffer.dtype))
        if self._checkpoint is not None:
            check_names(self._checkpoint, self._trained)
        if self._candidates:
            self._choose_tokens(self._candidates, self._surveys.values())
        token_rows = self._token_rows()
        self._table_of = {name: table for table, name in reversed(token_rows.items())}
        dropout, tokens = config.finetuning.lora_dropout, self._record.new_tokens
        self._specs = model.specs
        return add_adapters(
            model, LoraPlan(dropout, self._targets, tokens, token_rows), mesh.device
        )

    def _token_rows(self) -> dict[str, str]:
        """By table, peft's name for its trained rows. Tied tables share the embedding's."""
        if not self._record.new_tokens:
            return {}
        is_untied = OUTPUT_MATRIX in self._tables
        if is_untied and any(t.parameter == OUTPUT_MATRIX for t in self._targets):
            raise UserError(
                f"The output layer of {self._name} gets rows for new tokens, beside which peft "
                "cannot load an adapter. Leave lm_head out of --lora-target-modules."
            )
        paths = {module: path for path, module in self._skeleton.named_modules()}
        first, last = self._skeleton.get_input_embeddings(), self._skeleton.get_output_embeddings()
        layers = {WORD_EMBEDDING: first, OUTPUT_MATRIX: last if is_untied else first}
        ending = "token_adapter.trainable_tokens_delta.default"
        return {table: f"{paths[layer]}.{ending}" for table, layer in layers.items()}

    def starting_weight(self, config: TrainConfig, name: str, box: Box) -> "torch.Tensor":
        import torch

        from megatron_lite.model.initial_weights import initial_weight

        if self._checkpoint and name in self._checkpoint.manifest.shapes:
            return self._checkpoint.read(name, box)
        if name in self._trained:
            return initial_weight(self._specs[name], config.batch.seed, name, box)
        stored = self._base.model_config.vocab_size
        if table := self._table_of.get(name):  # New rows start at the mean of the old.
            mean = self._surveys[table].mean.cpu().float()[None]
            rows = [
                self._stored_rows(table, slice(n, n + 1)).float() if n < stored else mean
                for n in self._record.new_tokens[box[0].start : box[0].stop]
            ]
            return torch.cat(rows)[:, slices(box)[1]]
        added = set(range(stored, box[0].stop) if name in self._tables else ())
        if not (added and added.issubset(self._record.new_tokens)):
            return self._decoder.starting_weight(config, name, box)
        values = torch.zeros(shape_of(box))  # Trained rows replace the new ones, so need no mean.
        if old := range(box[0].start, stored):
            values[: len(old)] = self._base.read(name, (old, box[1]))
        return values


def _find_targets(base: HfSource, skeleton: Any) -> list["Target"]:
    """Our parameter for each of peft's adapters."""
    from megatron_lite.backends.transformers.lora import describe_adapters
    from megatron_lite.model.decoder import Decoder
    from megatron_lite.model.lora import Target

    untied = override(base.model_config, untie_embeddings_and_output_weights=True)
    stored = {
        plain_name(name): held for name, held in hf_tensors(base.family.names, untied).items()
    }
    decoder, targets = Decoder(untied), []
    pieces, paths = decoder.pieces(), {tensor: path for path, tensor in decoder.named_parameters()}
    for adapter in describe_adapters(skeleton):
        # transformers stacks the experts as we do, so the first one stands for all.
        name = text_name(adapter.parameter)
        name = name.replace(".experts.gate_up_proj", ".experts.0.up_proj.weight")
        held = stored.get(name.replace(".experts.down_proj", ".experts.0.down_proj.weight"))
        homes = {paths[pieces[ours].parameter] for ours in held.rows} if held else set()
        if (
            not held
            or len(held.shape) != 2
            or len(homes) > 1
            or min(homes).startswith("embedding.")
        ):
            raise NoNativeForm(
                "Our decoder adapts linear layers, routers and routed experts, not "
                f"{adapter.parameter.removesuffix('.weight')}. To use it, leave that out of "
                "--lora-target-modules."
            )
        [home] = homes
        down, up = (f"{adapter.name}.lora_{factor}.default.weight" for factor in "AB")
        rows = {} if home == OUTPUT_MATRIX or ".experts." in home else _rows_of(held)
        targets.append(Target(down, up, adapter.rank, adapter.scale, home, rows))
    return targets


def _rows_of(held: HfTensor) -> dict[str, list[int]]:
    """Where each row of our matrices lies in theirs. Within each group, the matrices take turns."""
    rows, start, group = {}, 0, sum(held.rows.values()) // held.groups
    for ours, count in held.rows.items():
        each = count // held.groups
        rows[ours] = [start + row // each * group + row % each for row in range(count)]
        start += each
    return rows
