"""Making a transformers model from the few facts that a checkpoint records about it."""

import dataclasses
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from megatron_lite.formats.hf.files import ModelFiles
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.runtime.hub import refuse_if_gated

if TYPE_CHECKING:
    import torch

RECORD_VERSION = 1


@dataclass(frozen=True)
class ModelRecord:
    """With the trained tensors, all that rebuilds the model."""

    location: str  # a hub id, or a folder's absolute path
    revision: str | None = None  # the hub's commit
    stamp: str | None = None  # of a folder's weight files, which could be replaced
    settings: dict[str, Any] = field(default_factory=dict)  # that we changed in the config
    rows: int = 0  # of the embedding, where the tokenizer outgrew it
    new_tokens: list[int] = field(default_factory=list)  # that the base model has not learned
    lora: dict[str, Any] | None = None  # LoraConfig's arguments
    quantize: str | None = None
    # Where the trained tensors are the whole model, its two configs: then the base is not needed.
    configs: dict[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        return {"version": RECORD_VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "ModelRecord":
        if saved["version"] > RECORD_VERSION:
            raise UserError("A newer megatron_lite saved this fine-tuned model. Upgrade.")
        return cls(**{key: value for key, value in saved.items() if key != "version"})


def read_config(record: ModelRecord, trust_remote_code: bool) -> Any:
    import transformers

    with _explained(record):
        if record.configs:
            stated = record.configs["model"]
            config = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(dict(stated))
        else:
            config = transformers.AutoConfig.from_pretrained(
                record.location, revision=record.revision, trust_remote_code=trust_remote_code
            )
    config.get_text_config().update(record.settings)
    return config


def load_skeleton(record: ModelRecord, trust_remote_code: bool) -> Any:
    """The model on the meta device: shapes and names, with no download and no memory."""
    import torch

    config = read_config(record, trust_remote_code)
    with _explained(record), torch.device("meta"):
        network = _auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
        if record.rows:
            network.resize_token_embeddings(record.rows, mean_resizing=False)
    return network


def load_base(
    record: ModelRecord,
    trust_remote_code: bool,
    dtype: "torch.dtype | str",
    quantize_on: "torch.device | None" = None,
) -> Any:
    """The pretrained weights, with rows for new tokens. They are on the host unless quantized."""
    config = read_config(dataclasses.replace(record, configs=None), trust_remote_code)
    placement: dict[str, Any] = {}
    if quantize_on is not None:
        placement = {"quantization_config": _quantization(record, dtype)}
        placement["device_map"] = {"": quantize_on}
    with _explained(record):
        network, report = _auto_class(config).from_pretrained(
            record.location,
            config=config,
            revision=record.revision,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
            **placement,
        )
    _refuse_missing(record, report)
    if record.rows:
        _grow_embeddings(network, record.rows)
    return network


def load_deferred(record: ModelRecord, trust_remote_code: bool, dtype: "torch.dtype | str") -> Any:
    """Like `load_base`, but with the weights left in their files."""
    import transformers

    from megatron_lite.backends.transformers.deferred import deferred_files, read_now

    files = ModelFiles(record.location)
    files.revision = record.revision
    skeleton = load_skeleton(dataclasses.replace(record, configs=None, rows=0), trust_remote_code)
    if (stated := files.json("generation_config.json")) is None:
        stated = transformers.GenerationConfig.from_model_config(files.config()).to_dict()
    tensors = deferred_files(files)
    network = _from_tensors(type(skeleton), record, skeleton.config, stated, tensors, dtype)
    read_now([*network.buffers(), *(p for p in network.parameters() if not p.is_floating_point())])
    if record.rows or record.lora:  # New and untrained tokens are set against all other rows.
        for layer in filter(
            None, [network.get_input_embeddings(), network.get_output_embeddings()]
        ):
            read_now(layer.parameters())
    if record.rows:
        _grow_embeddings(network, record.rows)
    return network


def load_complete(
    record: ModelRecord, tensors: dict[str, "torch.Tensor"], dtype: "torch.dtype"
) -> Any:
    """A model all of whose tensors are given. It needs `record.configs`, and no base."""
    assert record.configs is not None
    config = read_config(record, trust_remote_code=False)
    kind = _auto_class(config)._model_mapping[type(config)]
    return _from_tensors(kind, record, config, record.configs["generation"], tensors, dtype)


def _from_tensors(
    kind: Any,
    record: ModelRecord,
    config: Any,
    generation: dict[str, Any],
    tensors: dict[str, "torch.Tensor"],
    dtype: "torch.dtype | str",
) -> Any:
    import transformers

    with _explained(record):
        network, report = kind.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            generation_config=transformers.GenerationConfig.from_dict(generation),
            output_loading_info=True,
        )
    _refuse_missing(record, report)
    return network


def configs_if_complete(network: Any) -> dict[str, Any] | None:
    """None if the model has code of its own, or tensors that are not trained and so not saved."""
    stored = network.state_dict(keep_vars=True).values()
    is_builtin = type(network).__module__.startswith("transformers.models.")
    if not (is_builtin and all(tensor.requires_grad for tensor in stored)):
        return None
    configs = {"model": network.config, "generation": network.generation_config}
    return {key: json.loads(config.to_json_string()) for key, config in configs.items()}


def without_peft(network: Any) -> Any:
    """The transformers model inside a PeftModel, with its adapters in place."""
    return network.get_base_model() if hasattr(network, "peft_config") else network


def decoder_start_token(network: Any) -> int | None:
    stated = network.generation_config.decoder_start_token_id
    return getattr(network.config, "decoder_start_token_id", None) if stated is None else stated


def _auto_class(config: Any) -> Any:
    import transformers

    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    return transformers.AutoModelForCausalLM


def _quantization(record: ModelRecord, dtype: "torch.dtype | str") -> Any:
    from transformers import BitsAndBytesConfig

    if record.quantize == "8bit":
        # It warns at every matmul of every step that it casts the input to fp16.
        logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def _grow_embeddings(network: Any, rows: int) -> None:
    """New rows start at the mean of the old, which leaves predictions nearly as they were."""
    old = len(network.get_input_embeddings().weight)
    network.resize_token_embeddings(rows, mean_resizing=False)
    for layer in filter(None, [network.get_input_embeddings(), network.get_output_embeddings()]):
        for table in layer.parameters():
            table.data[old:] = table.data[:old].float().mean(dim=0)


def _refuse_missing(record: ModelRecord, report: Mapping[str, Any]) -> None:
    if missing := report["missing_keys"]:  # transformers would leave them random.
        raise UserError(
            f"{record.location} is no complete language model: it lacks "
            f"{listed(sorted(missing), 2)}. Name another --hf-model."
        )


@contextmanager
def no_progress_bars() -> Iterator[None]:
    """They would litter a log, and every rank would draw its own."""
    from transformers.utils import logging as output

    had_bars = output.is_progress_bar_enabled()
    output.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            output.enable_progress_bar()


@contextmanager
def _explained(record: ModelRecord) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        with no_progress_bars():
            yield
    except (OSError, ValueError, KeyError, ImportError, RuntimeError, SafetensorError) as error:
        refuse_if_gated(record.location, error)
        if "trust_remote_code" in str(error):
            raise UserError(
                f"{record.location} comes with code of its own. If you trust it, pass "
                "--trust-remote-code."
            ) from None
        if isinstance(error, OSError) and error.errno:  # such as a full disk
            raise
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        how = f" with --quantize {record.quantize}" if record.quantize else ""
        raise UserError(f"transformers cannot load {record.location}{how}: {reason}") from error
