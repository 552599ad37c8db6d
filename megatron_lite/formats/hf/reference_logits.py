"""The logits of transformers' own model of a folder, against which a conversion is checked."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from megatron_lite.formats.fitting import cast
from megatron_lite.formats.tensor_files.stored import Readable, some
from megatron_lite.formats.verify import failed_check


@torch.no_grad()
def transformers_logits(
    stated: dict[str, Any],
    tensors: Mapping[str, Readable],
    tokens: Tensor,
    rows: int,
    dtype: str | None,
) -> Tensor:
    """`stated` is the config.json. A module has its weights only as it runs."""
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
        raise failed_check(f"transformers and the files disagree about {some(unmatched)}")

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
