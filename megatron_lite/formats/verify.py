"""The checks that a converted model passes before it appears. Each returns a line of the report."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_lite.families.equivalence import obstacles
from megatron_lite.formats.source import Fitted, ModelSource, cast
from megatron_lite.formats.tensor_files.stored import Readable, raw_bytes
from megatron_lite.model.decoder import Decoder
from megatron_lite.model.decoder_spec import tensor_specs
from megatron_lite.runtime.errors import UserError, listed

# As a share of the largest logit. fp32 rounding stays far below, and a misplaced tensor far above.
LOGIT_TOLERANCE = 2e-4
_PROBE_TOKENS = 48
# An embedding with more numbers than this takes part with its first rows, to bound the memory.
EMBEDDING_LIMIT = 2**26


def failed_check(reason: str) -> UserError:
    return UserError(f"The conversion failed its check, so nothing was written: {reason}.")


def compare_tensors(meant: ModelSource, written: ModelSource) -> str:
    if lost := obstacles(meant.model_config, written.model_config):
        raise failed_check(f"the output lost {', '.join(lost)}")
    names = tensor_specs(meant.model_config)
    for name in names:
        if _digest(meant.weight(name)) != _digest(written.weight(name)):
            raise failed_check(f"{name} was not read back as it was written")
    return f"Tensors: all {len(names)} were read back bit for bit, with none left over or missing."


def _digest(tensor: Tensor) -> tuple[Any, ...]:
    """So that two large tensors are compared with one in memory at a time."""
    return tensor.shape, tensor.dtype, hashlib.sha256(raw_bytes(tensor)).digest()


def compare_logits(source: ModelSource, written: ModelSource, dtype: str | None) -> str:
    """Both sides run in fp32, a part at a time; transformers runs the one that it can."""
    config = source.model_config
    length = min(_PROBE_TOKENS, config.max_position_embeddings or _PROBE_TOKENS)
    rows = min(config.vocab_size, EMBEDDING_LIMIT // config.hidden_size)
    tokens = torch.randint(rows, (1, length), generator=torch.Generator().manual_seed(0))

    def our_logits(side: ModelSource) -> Tensor:
        cut = Fitted(side, replace(side.model_config, vocab_size=rows), dtype)
        return _layerwise_logits(cut, tokens)

    if (theirs := written.reference_logits(tokens, rows, dtype)) is not None:
        ours = our_logits(source)
        sides = "our decoder on the input against transformers on the output"
    elif (theirs := source.reference_logits(tokens, rows, dtype)) is not None:
        ours = our_logits(written)
        sides = "transformers on the input against our decoder on the output"
    else:
        ours, theirs = our_logits(source), our_logits(written)
        sides = "our decoder on both sides, as transformers reads neither"
    if not ours.isfinite().all():
        raise failed_check(
            "the model's logits are not finite (--no-verify converts it all the same)"
        )
    difference = (ours - theirs).abs().max().item()
    if not difference <= LOGIT_TOLERANCE * max(1.0, ours.abs().max().item()):
        raise failed_check(f"the logits differ by {difference:.2g} ({sides})")
    sides += f", with the weights of both rounded to {dtype}" * (dtype not in (None, "float32"))
    sides += f", over the first {rows:,} ids" * (rows < config.vocab_size)
    return f"Logits: largest difference {difference:.1e} on {length} tokens ({sides})."


@torch.no_grad()
def _layerwise_logits(source: ModelSource, tokens: Tensor) -> Tensor:
    """[batch, seq, vocabulary], computed in fp32 on the CPU with one layer in memory at a time."""

    def part(layers: range, *, embedding: bool = False, head: bool = False) -> Decoder:
        model = Decoder(source.model_config, [layers], with_embedding=embedding, with_head=head)
        return model.load(source.weight)

    hidden = part(range(0), embedding=True).transform(tokens)
    for index in range(source.model_config.num_layers):
        hidden = part(range(index, index + 1)).transform(hidden)
    return part(range(0), head=True).logits(hidden)


def verify(source: ModelSource, meant: Fitted, written: ModelSource, logits: bool) -> list[str]:
    lines = [compare_tensors(meant, written)]
    if not logits:
        return [*lines, "Logits: not compared (--no-verify)."]
    return [*lines, compare_logits(source, written, meant.dtype)]


@torch.no_grad()
def transformers_logits(
    stated: dict[str, Any],
    tensors: Mapping[str, Readable],
    tokens: Tensor,
    rows: int,
    dtype: str | None,
) -> Tensor:
    """`stated` is the config.json. A module has its weights only as it runs."""
    import transformers

    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(stated))
    except Exception as error:  # Its validators raise several unrelated types.
        raise failed_check(f"transformers rejects the config ({error})") from None
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    if rotary := getattr(model.base_model, "rotary_emb", None):
        model.base_model.rotary_emb = type(rotary)(config)  # Its frequencies are computed.
    names = {parameter: name for name, parameter in model.named_parameters()}
    if unmatched := sorted(set(names.values()) ^ set(tensors)):
        raise failed_check(f"transformers and the files disagree about {listed(unmatched)}")

    by_token = (model.get_input_embeddings(), model.get_output_embeddings())
    by_token[0].padding_idx = None  # It may lie beyond `rows`, and only matters to gradients.

    def fill(module: Any, _inputs: Any) -> None:
        for key, parameter in list(module.named_parameters(recurse=False)):
            name = names[parameter]
            weight = tensors[name].read()[: rows if module in by_token else None]
            setattr(module, key, torch.nn.Parameter(cast(weight, dtype, name).float()))

    def empty(module: Any, _inputs: Any, _output: Any) -> None:
        for key in list(dict(module.named_parameters(recurse=False))):
            setattr(module, key, None)

    for module in model.modules():
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(empty)
    return model(tokens, use_cache=False).logits
