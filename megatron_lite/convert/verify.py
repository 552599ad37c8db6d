"""The checks that a converted model passes before it appears. Each returns a line of the report."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_lite.checkpoint.source import ModelSource
from megatron_lite.convert.fitting import Fitted, cast, obstacles
from megatron_lite.convert.hf_source import HfSource
from megatron_lite.convert.stored import some
from megatron_lite.model.streaming import streamed_logits
from megatron_lite.model.tensors import tensor_specs
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# As a share of the largest logit. fp32 rounding stays far below, and a misplaced tensor far above.
LOGIT_TOLERANCE = 2e-4
_PROBE_TOKENS = 48


def _failed(reason: str) -> UserError:
    return UserError(f"The conversion failed its check, so nothing was written: {reason}.")


def compare_tensors(meant: ModelSource, written: ModelSource) -> str:
    if lost := obstacles(meant.model_config, written.model_config):
        raise _failed(f"the output lost {', '.join(lost)}")
    names = tensor_specs(meant.model_config)
    for name in names:
        if not _same_bits(meant.weight(name), written.weight(name)):
            raise _failed(f"{name} was not read back as it was written")
    return f"Tensors: all {len(names)} were read back bit for bit, with none left over or missing."


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    return first.contiguous().view(torch.int16).equal(second.contiguous().view(torch.int16))


def compare_logits(source: ModelSource, written: ModelSource, dtype: str | None) -> str:
    """Both sides run in fp32, a part at a time; transformers runs the one that it can."""
    config = source.model_config
    length = min(_PROBE_TOKENS, config.max_position_embeddings or _PROBE_TOKENS)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (1, length), generator=generator)
    rounded = Fitted(source, config, dtype)
    if isinstance(written, HfSource):
        ours, theirs = streamed_logits(rounded, tokens), _transformers_logits(written, tokens, None)
        sides = "our decoder on the input against transformers on the output"
    elif isinstance(source, HfSource):
        ours, theirs = streamed_logits(written, tokens), _transformers_logits(source, tokens, dtype)
        sides = "transformers on the input against our decoder on the output"
    else:
        ours, theirs = streamed_logits(rounded, tokens), streamed_logits(written, tokens)
        sides = "our decoder on both sides, as transformers reads neither"
    if not ours.isfinite().all():
        raise _failed("the model's logits are not finite (--no-verify converts it all the same)")
    difference = (ours - theirs).abs().max().item()
    if not difference <= LOGIT_TOLERANCE * max(1.0, ours.abs().max().item()):
        raise _failed(f"the logits differ by {difference:.2g} ({sides})")
    rounding = f", with the weights of both rounded to {dtype}" * (dtype not in (None, "float32"))
    return f"Logits: largest difference {difference:.1e} on {length} tokens ({sides}{rounding})."


@torch.no_grad()
def _transformers_logits(source: HfSource, tokens: Tensor, dtype: str | None) -> Tensor:
    """transformers' own model of the files, in which a module has its weights only as it runs."""
    import transformers

    try:
        config = transformers.AutoConfig.for_model(**copy.deepcopy(source.stated))
    except Exception as error:  # Its validators raise several unrelated types.
        raise _failed(f"transformers rejects the config ({error})") from None
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    if rotary := getattr(model.base_model, "rotary_emb", None):
        model.base_model.rotary_emb = type(rotary)(config)  # Its frequencies are computed.
    names = {parameter: name for name, parameter in model.named_parameters()}
    if unmatched := sorted(set(names.values()) ^ set(source.tensors)):
        raise _failed(f"transformers and the files disagree about {some(unmatched)}")

    def fill(module: Any, _inputs: Any) -> None:
        for key, parameter in list(module.named_parameters(recurse=False)):
            name = names[parameter]
            weight = cast(source.tensors[name].read(), dtype, name).float()
            setattr(module, key, torch.nn.Parameter(weight))

    def empty(module: Any, _inputs: Any, _output: Any) -> None:
        for key in list(dict(module.named_parameters(recurse=False))):
            setattr(module, key, None)

    for module in model.modules():
        module.register_forward_pre_hook(fill)
        module.register_forward_hook(empty)
    return model(tokens, use_cache=False).logits


def compare_tokenizers(tokenizer: Tokenizer, folder: Path) -> str:
    import transformers

    loaded = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if loaded.encode(tokenizer.probe, add_special_tokens=False) == tokenizer.encode(
        tokenizer.probe
    ):
        return "Tokenizer: AutoTokenizer gives the same ids as ours on a sample text."
    logger.warning(
        "AutoTokenizer opens the exported tokenizer as %s, which gives other ids than training "
        "saw. Load it with PreTrainedTokenizerFast.from_pretrained.",
        type(loaded).__name__,
    )
    return "Tokenizer: AutoTokenizer gives OTHER ids than ours on a sample text."


def verify(source: ModelSource, meant: Fitted, written: ModelSource, logits: bool) -> list[str]:
    lines = [compare_tensors(meant, written)]
    if not logits:
        return [*lines, "Logits: not compared (--no-verify)."]
    return [*lines, compare_logits(source, written, meant.dtype)]
