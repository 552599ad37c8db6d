"""Finds the families, and the one for a config.json or for a model. Needs no transformers."""

import importlib
import pkgutil
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from operator import itemgetter
from typing import Any

from megatron_lite import families
from megatron_lite.config.architecture import architecture_faults
from megatron_lite.config.experts import expert_faults
from megatron_lite.config.options import build, flag
from megatron_lite.config.sections.model import ModelConfig
from megatron_lite.families.equivalence import obstacles
from megatron_lite.families.family import Family
from megatron_lite.families.mup_folding import fold_mup, unfolded_scale_note
from megatron_lite.families.rotary import ATTENTION_KEYS, MROPE_KEYS
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.hf_export import check_exportable

# Keys that an export writes anew, beside the family's own.
_REWRITTEN = {
    *("architectures", "model_type", "transformers_version", "_name_or_path"),
    *("dtype", "torch_dtype", "n_ctx", *ATTENTION_KEYS),
}
_NEAREST = 3  # families that the refusal of an export names


class NoNativeForm(UserError):
    """The model has an architecture or a setting that our decoder does not cover."""


def _find_families() -> dict[str, Family]:
    """Each module of this package that defines FAMILY, by its name, which is the model_type."""
    names = [module.name for module in pkgutil.iter_modules(families.__path__)]
    modules = {name: importlib.import_module(f"{families.__name__}.{name}") for name in names}
    found = {name: module.FAMILY for name, module in modules.items() if hasattr(module, "FAMILY")}
    return dict(sorted(found.items(), key=lambda item: item[1].export_order))


FAMILIES = _find_families()


def read_config(stated: Mapping[str, Any], where: str) -> ModelConfig:
    kind = stated.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise NoNativeForm(
            f"{where} has an unknown architecture: its model_type is {kind!r}, and the families "
            f"that convert are {', '.join(FAMILIES)}."
        )
    config, refused = _read(stated, where)
    if refused:
        raise NoNativeForm(f"{where} has settings that our decoder cannot represent: {refused}.")
    sizes = (config.num_layers, config.num_attention_heads, config.vocab_size)
    if not all(sizes) or not config.max_position_embeddings:
        raise UserError(f"config.json of {where} gives no layers, heads, vocabulary or length.")
    if fault := next(chain(architecture_faults(config, 0), expert_faults(config)), None):
        raise NoNativeForm(f"{where} has settings that our decoder does not take. {fault}")
    return config


def _read(stated: Mapping[str, Any], where: str) -> tuple[ModelConfig, str]:
    """The nearest model that we can be, and the settings that it leaves out."""
    family = FAMILIES[stated["model_type"]]
    stated = {**stated} | {key: stated[old] for old, key in family.aliases.items() if old in stated}
    refused = {
        key: stated[key]
        for key, neutral in family.neutral.items()
        if stated.get(key) not in (None, *neutral)
    }
    without_head = family.architecture.replace("ForCausalLM", "Model").replace("LMHead", "")
    if stated.get("architectures") not in (None, [family.architecture], [without_head]):
        refused["architectures"] = stated["architectures"]
    try:
        code = [v for k, v in dict(stated.get("auto_map") or {}).items() if k != "AutoTokenizer"]
        if not all(str(entry).startswith(family.own_code) for entry in code):
            refused["auto_map"] = stated["auto_map"]
        values = family.read(stated, refused)
        config = build(ModelConfig, {k: v for k, v in values.items() if v is not None})
    except (UserError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise UserError(f"config.json of {where} has a value of the wrong kind: {error}") from None
    return config, ", ".join(f"{key} = {value!r}" for key, value in refused.items())


def other_keys(stated: Mapping[str, Any]) -> dict[str, Any]:
    """What config.json says that is no part of the architecture, such as the token ids."""
    family = FAMILIES[stated["model_type"]]
    ours = _REWRITTEN | {*family.keys, *family.aliases, *family.derived}
    ours |= {"auto_map"} if family.own_code else set()  # An export has no such code.
    others = {key: value for key, value in stated.items() if key not in ours}
    rope = stated.get("rope_scaling") or stated.get("rope_parameters") or {}
    images = {key: rope[key] for key in MROPE_KEYS if key in rope}
    return others | ({"rope_parameters": images} if images else {})


def write_config(
    config: ModelConfig, preferred: str | None = None, activation: str | None = None
) -> dict[str, Any]:
    """config.json in the first family that holds the model exactly.

    `activation` is the base model's name for it: tanh GELU has several, which round differently.
    """
    if own := [f"{flag(option)} {name}" for option, name in config.own_blocks.items()]:
        raise UserError(
            f"No Hugging Face family holds a model with a block of your own ({', '.join(own)}). "
            "Keep it as a checkpoint, which your script can generate from and evaluate."
        )
    misfits, note = [], unfolded_scale_note(config)
    # `Fitted` makes the weights match.
    config = replace(fold_mup(config)[0], rotary_interleaved=False)
    for kind in sorted(FAMILIES, key=lambda kind: kind != preferred):
        family = FAMILIES[kind]
        if not family.suits(config):
            continue
        stated = {"architectures": [family.architecture], "model_type": kind}
        stated |= family.write(config, activation)
        held, refused = _read(stated, kind)
        lost = obstacles(config, held) + family.rejects(config) or [refused] * bool(refused)
        if not lost:
            return stated
        misfits.append((len(lost), f"{kind} cannot hold {', '.join(lost)}"))
    reasons = "".join(f"\n  {text}" for _, text in sorted(misfits, key=itemgetter(0))[:_NEAREST])
    raise UserError(f"No Hugging Face family holds this model exactly. The nearest:{reasons}{note}")


def check_tokenizer(tokenizer: Tokenizer, model_type: str | None) -> None:
    """None stands for any model: what loads where the class is forced loads anywhere."""
    forcing = [kind for kind, family in FAMILIES.items() if family.forces_tokenizer_class]
    model_type = model_type or forcing[0]
    check_exportable(tokenizer, model_type, forces_class=model_type in forcing)
