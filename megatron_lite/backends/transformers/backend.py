"""A transformers model as a backend: one that our decoder cannot hold, with or without LoRA."""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.backends.interface import Backend, LoadOptions
from megatron_lite.backends.transformers import loading
from megatron_lite.backends.transformers.loading import ModelRecord
from megatron_lite.backends.transformers.source import (
    TransformersSource,
    check_names,
    find_peft_folder,
    record_of,
    stored_record,
)
from megatron_lite.config.checks import ModelRules
from megatron_lite.config.options import flag, flatten
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.config.train import TrainConfig
from megatron_lite.families.registry import check_tokenizer
from megatron_lite.formats.checkpoint.store import Checkpoint
from megatron_lite.formats.exporting import ExportOptions
from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.formats.source import HubDetails, ModelSource
from megatron_lite.runtime.boxes import Box
from megatron_lite.runtime.errors import Problems, UserError, require
from megatron_lite.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from megatron_lite.backends.language_model import LanguageModel
    from megatron_lite.backends.transformers.token_rows import Candidates, Survey
    from megatron_lite.model.trainable import TrainableModel
    from megatron_lite.parallel.mesh import Mesh

logger = logging.getLogger(__name__)

# What architectures call our two kinds of dropout. T5's dropout_rate is both.
_DROPOUT_KEYS = {
    "hidden_dropout": (
        *("hidden_dropout", "dropout", "dropout_rate", "resid_pdrop", "embd_pdrop"),
        *("resid_dropout", "embed_dropout", "activation_dropout"),
    ),
    "attention_dropout": ("attention_dropout", "attn_pdrop"),
}
_FREE_FLAGS = (*_DROPOUT_KEYS, "make_vocab_size_divisible_by")


def _faults(config: TrainConfig) -> Iterator[str]:
    for name in ("log_layer_stats", "log_max_attention_logit"):
        if getattr(config.logging, name):
            yield (
                f"{flag(name)} looks inside our decoder's layers, and this model trains as "
                "transformers builds it. Leave the flag out."
            )


class TransformersBackend(Backend):
    rules = ModelRules(faults=_faults)
    has_block_specs = has_static_shapes = has_our_tensor_names = False

    def __init__(self, source: Checkpoint | TransformersSource) -> None:
        self.source = source
        self._checkpoint = source if isinstance(source, Checkpoint) else None

    @cached_property
    def encoder_decoder(self) -> bool:  # type: ignore[override]
        """As config.json states it, which serves `inspect`. `prepare` asks the model itself."""
        saved = self._checkpoint
        record = stored_record(saved) if saved else ModelRecord(self.source.description)
        configs = record.configs
        stated = configs["model"] if configs else ModelFiles(record.location).json("config.json")
        return bool(stated and stated.get("is_encoder_decoder"))

    @cached_property
    def _stored(self) -> ModelRecord:
        source = self.source
        return record_of(source) if isinstance(source, Checkpoint) else source.record()

    def prepare(self, config: TrainConfig) -> None:
        from megatron_lite.backends.transformers.experts import balance_coefficient

        _check_flags(config)
        source = self.source
        self._trust = config.tokenizer.trust_remote_code
        self._record = dataclasses.replace(
            self._stored, lora=_lora_settings(config), quantize=config.finetuning.quantize
        )
        self._name = self._record.location
        # Built without weights, so that a dry run meets whatever transformers or peft refuse.
        skeleton = loading.load_skeleton(self._record, self._trust)
        self._stated = skeleton.config.get_text_config()
        self.encoder_decoder = bool(skeleton.config.is_encoder_decoder)
        self._own = ModelConfig(
            vocab_size=len(skeleton.get_input_embeddings().weight),
            max_position_embeddings=getattr(self._stated, "max_position_embeddings", None),
            hidden_dropout=max(self._dropouts("hidden_dropout").values(), default=0.0),
            attention_dropout=max(self._dropouts("attention_dropout").values(), default=0.0),
        )
        self._check_model(config, skeleton.config)
        self._balance = balance_coefficient(skeleton)
        total = sum(parameter.numel() for parameter in skeleton.parameters())
        with skeleton.device:  # peft would draw every adapter on the host.
            self._skeleton = self._with_adapters(skeleton, 0)
        self._trained = {
            name: p for name, p in self._skeleton.named_parameters() if p.requires_grad
        }
        self._counts = total, sum(parameter.numel() for parameter in self._trained.values())
        is_of_0_1_0 = isinstance(source, Checkpoint) and source.manifest.version == 1
        if self._balance and is_of_0_1_0 and not self._stated.output_router_logits:
            logger.warning(
                "Release 0.1.0 trained %s without its load-balancing loss. From here on that loss "
                "is trained, at the config's weight of %g.",
                source.description,
                self._balance,
            )
        if isinstance(source, TransformersSource):
            source.model_config = self._own
            if source.misfit:
                logger.info(
                    "Training it as a transformers model, since our decoder cannot: %s",
                    source.misfit,
                )

    def check_given(self, names: Collection[str]) -> None:
        if self._balance and "moe_aux_loss_coeff" in names:
            raise UserError(
                f"--moe-aux-loss-coeff cannot change {self._name}, which trains as transformers "
                f"builds it, with the router_aux_loss_coef of its config ({self._balance:g}). "
                "Leave the flag out, or set that key in a copy of the model."
            )

    def parameter_counts(self, config: TrainConfig, stage: int | None = None) -> tuple[int, int]:
        return self._counts

    def check_export(self, model: ModelConfig, tokenizer: Tokenizer | None = None) -> None:
        if tokenizer is not None:
            check_tokenizer(tokenizer, None)

    def hub_details(self) -> HubDetails:
        dtype = self._stated.dtype
        return HubDetails(
            transformers=self._record.to_json(),
            base_model=self._name if self._record.revision else None,
            dtype=None if dtype is None else str(dtype).removeprefix("torch."),
        )

    def build(
        self,
        config: TrainConfig,
        mesh: "Mesh",
        dtype: "torch.dtype",
        tokenizer: Tokenizer | None,
        special_ids: Collection[int],
    ) -> "TrainableModel":
        import torch

        from megatron_lite.backends.transformers.deferred import deferred_checkpoint
        from megatron_lite.backends.transformers.model import TransformersModel
        from megatron_lite.backends.transformers.token_rows import survey

        record = self._record = self._fitted(config, tokenizer)
        # Weights that are trained are read as stored: the master copies keep every bit.
        read_as = dtype if record.lora or dtype == torch.float32 else "auto"
        if record.configs and self._checkpoint is not None:
            network = loading.load_complete(record, deferred_checkpoint(self._checkpoint), dtype)
        elif config.parallel.zero_stage == 3:
            network = loading.load_deferred(record, self._trust, read_as)
        else:
            device = mesh.device if record.quantize else None
            network = loading.load_base(record, self._trust, read_as, device)
        if record.quantize and not any(
            "bitsandbytes" in type(m).__module__ for m in network.modules()
        ):
            raise UserError(f"--quantize found no layer in {self._name} to quantize.")
        if dtype == torch.float16 and network._keep_in_fp32_modules:
            logger.warning(
                "%s is known to overflow in fp16. Prefer --bf16.", network.config.model_type
            )
        if found := self._token_candidates(config, tokenizer, special_ids):
            layers = filter(None, [network.get_input_embeddings(), network.get_output_embeddings()])
            tables = {layer.weight for layer in layers}
            surveys = [survey(table.__getitem__, len(table), found.used) for table in tables]
            self._choose_tokens(found, surveys)
        network = self._with_adapters(network, config.batch.seed)
        if not record.lora:
            self._record = dataclasses.replace(record, configs=loading.configs_if_complete(network))
        model = TransformersModel(network, dtype)
        if self._checkpoint is not None:
            check_names(self._checkpoint, model.trained_tensors())
        self._starting_weights = model.starting_weights
        return model

    def starting_weight(self, config: TrainConfig, name: str, box: Box) -> "torch.Tensor":
        from megatron_lite.backends.transformers.deferred import read_box

        if self._checkpoint is not None and name in self._checkpoint.manifest.shapes:
            return self._checkpoint.read(name, box)
        return read_box(self._starting_weights[name], box)

    def places_read(self) -> list[str]:
        source = self.source
        if isinstance(source, Checkpoint):
            record = stored_record(source)
            return [source.description] if record.configs else [source.description, record.location]
        adapter = find_peft_folder(source.location, source.trust_remote_code)
        return [adapter.location, adapter.base.location] if adapter else [source.description]

    def as_decoder(self) -> ModelSource:
        raise self._no_conversion()

    def export_hf(self, output: Path, options: ExportOptions) -> list[str]:
        from megatron_lite.backends.transformers.export import export_checkpoint, export_merged

        if isinstance(source := self.source, Checkpoint):
            return export_checkpoint(source, output, options)
        adapter = find_peft_folder(source.location, options.trust_remote_code)
        if not (adapter and options.merge_lora):
            raise self._no_conversion()
        return export_merged(adapter, output, options)

    def load(self, options: LoadOptions) -> "LanguageModel":
        from megatron_lite.backends.transformers.inference import load_network

        return load_network(self.source, options)

    def _no_conversion(self) -> UserError:
        if isinstance(self.source, TransformersSource) and self.source.misfit:
            return self.source.misfit
        return UserError(
            f"{self.source.description} holds a transformers model or its adapters, which "
            "convert only --to hf."
        )

    def _token_candidates(
        self, config: TrainConfig, tokenizer: Tokenizer | None, special_ids: Collection[int]
    ) -> "Candidates | None":
        """Only a new LoRA run chooses tokens whose rows it trains."""
        from megatron_lite.backends.transformers.token_rows import candidates

        if not self._record.lora or self._checkpoint is not None or tokenizer is None:
            return None
        rows, added = self._own.vocab_size, config.tokenizer.add_tokens
        return candidates(self.source.tokenizer(), tokenizer, rows, set(added), special_ids)

    def _choose_tokens(self, found: "Candidates", surveys: Iterable["Survey"]) -> None:
        self._record = dataclasses.replace(self._record, new_tokens=found.to_train(surveys))

    def _with_adapters(self, network: Any, seed: int) -> Any:
        if not self._record.lora:
            return network
        from megatron_lite.backends.transformers.lora import add_adapters

        return add_adapters(network, self._record, seed)

    def _fitted(self, config: TrainConfig, tokenizer: Tokenizer | None) -> ModelRecord:
        """The record with the run's dropout, and with the tokens that its data added."""
        settings = dict(self._record.settings)
        for name in _DROPOUT_KEYS:
            if (rate := getattr(config.model, name)) != getattr(self._own, name):
                if not self._dropouts(name):
                    raise UserError(f"{self._name} has no {flag(name)}. Leave the flag out.")
                settings |= dict.fromkeys(self._dropouts(name), rate)
        grown = config.model.vocab_size if config.model.vocab_size > self._own.vocab_size else 0
        if self._checkpoint is not None and grown:
            raise UserError(
                f"The tokenizer has outgrown {self._checkpoint.description}. Convert that with "
                "--to hf and pass the result as --hf-model."
            )
        rows = grown if self._checkpoint is None and tokenizer is not None else self._record.rows
        return dataclasses.replace(self._record, settings=settings, rows=rows)

    def _dropouts(self, name: str) -> dict[str, float]:
        found = {key: getattr(self._stated, key, None) for key in _DROPOUT_KEYS[name]}
        return {key: float(rate) for key, rate in found.items() if isinstance(rate, int | float)}

    def _check_model(self, config: TrainConfig, stated: Any) -> None:
        problems = Problems()
        if stated.model_type == "switch_transformers" and version("transformers").startswith(
            "5.17."
        ):
            problems.add(
                "In transformers 5.17, Switch's router gives no logits for its losses. Install "
                "transformers 5.18 or newer."
            )
        default, own = flatten(ModelConfig()), flatten(self._own)
        for name, value in flatten(config.model).items():
            if value not in (default[name], own[name]) and name not in _FREE_FLAGS:
                problems.add(
                    f"{flag(name)} cannot change {self._name}, which trains as transformers "
                    "builds it. Leave the flag out."
                )
        longest = self._own.max_position_embeddings
        if longest and config.batch.seq_length > longest:
            problems.add(
                f"--seq-length {config.batch.seq_length} is more than the {longest} positions of "
                f"{self._name}. Lower it."
            )
        if getattr(stated, "quantization_config", None):
            problems.add(
                f"{self._name} is quantized already. Name the original model, and pass "
                "--quantize with --lora-rank."
            )
        problems.raise_if_any()


def _check_flags(config: TrainConfig) -> None:
    problems, tuning = Problems(), config.finetuning
    if tuning.quantize and not tuning.lora_rank:
        problems.add("--quantize needs --lora-rank: quantized weights cannot be trained.")
    if tuning.quantize and config.parallel.zero_stage == 3:
        problems.add("ZeRO-3 cannot shard the weights of --quantize. Pass --zero-stage 1 or 2.")
    if config.data.reset_attention_mask != config.data.reset_position_ids:
        problems.add(
            "A transformers model takes --reset-attention-mask and --reset-position-ids only "
            "together. Pass both or neither."
        )
    needed = {"peft": "lora_rank", "bitsandbytes": "quantize"}
    for package, name in needed.items():
        with problems.collect():
            if getattr(tuning, name):
                require(package, extra="finetune", needed_for=flag(name))
    problems.raise_if_any()


def _lora_settings(config: TrainConfig) -> dict[str, Any] | None:
    tuning = config.finetuning
    if not tuning.lora_rank:
        return None
    return {
        "r": tuning.lora_rank,
        "lora_alpha": 2 * tuning.lora_rank if tuning.lora_alpha is None else tuning.lora_alpha,
        "lora_dropout": tuning.lora_dropout,
        "target_modules": list(tuning.lora_target_modules),
    }
