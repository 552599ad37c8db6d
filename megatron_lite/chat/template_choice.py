"""Which chat template a run uses, and the tokenizer that carries it into the export."""

import contextlib
import json
import logging
from pathlib import Path
from typing import Any

import tokenizers

from megatron_lite.chat.template import ChatTemplate
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.runtime.text_file import read_text
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer

logger = logging.getLogger(__name__)

BUILTIN_TEMPLATE = Path(__file__).with_name("chatml.jinja")
_OWN = "the model's chat template"


def choose_templates(
    tokenizer: Tokenizer, choice: str | None, *, add_end_token: bool
) -> tuple[Tokenizer, dict[str, ChatTemplate]]:
    """The templates by name: 'default', and for some models 'tool_use'. None for 'none'."""
    definition, given = tokenizer.hf_form()
    settings = {key: value for key, value in given.items() if key != "chat_template"}
    if choice == "none":  # A template left in would have `generate` and `evaluate` prompt with it.
        plain = JsonTokenizer(definition, settings, tokenizer.name)
        return (tokenizer if settings == given else plain), {}

    is_own = choice is None and bool(given.get("chat_template"))
    if is_own:
        settings = given
    elif choice is None or choice == "builtin":
        if choice is None:
            logger.info("The model has no chat template, so it gets the built-in ChatML one.")
        definition = _with_special_tokens(definition, ["<|im_start|>", "<|im_end|>"])
        bos = "{{- bos_token -}}\n" if tokenizer.adds_bos else ""
        settings["chat_template"] = bos + BUILTIN_TEMPLATE.read_text(encoding="utf-8")
    else:
        settings["chat_template"] = read_text(
            Path(choice).expanduser(), "--chat-template (builtin, none or a Jinja file)"
        )
    name = _OWN if is_own else f"--chat-template {choice or 'builtin'}"
    templates = _templates_of(definition, settings, name)

    ends = [end for template in templates.values() for end in template.turn_ends]
    known = _added_tokens(definition)
    if add_end_token and (missing := list(dict.fromkeys(e for e in ends if e not in known))):
        logger.info("Adding %s to the tokenizer, so that generation can stop.", listed(missing))
        definition = _with_special_tokens(definition, missing)
        templates = _templates_of(definition, settings, name)
    elif is_own:
        return tokenizer, templates

    end = templates["default"].end_of_turn
    uses_eos = any("eos_token" in template.source for template in templates.values())
    if end in _added_tokens(definition) and not uses_eos:
        settings = settings | {"eos_token": end}  # Serving engines stop at the tokenizer's EOS.
    return JsonTokenizer(definition, settings, tokenizer.name), templates


def stop_ids(tokenizer: Tokenizer, templates: dict[str, ChatTemplate] | None = None) -> list[int]:
    """The EOS, then the tokens that end a reply in these templates or else the tokenizer's own."""
    added: dict[str, int] = {}
    # Fine-tuning refuses a tokenizer or template that fails here, so it has taught no such end.
    with contextlib.suppress(UserError):
        definition, settings = tokenizer.as_json().hf_form()
        added = _added_tokens(definition)
        if templates is None and settings.get("chat_template"):
            templates = _templates_of(definition, settings, _OWN)
    ends = [t for each in (templates or {}).values() for t in each.stop_tokens if t in added]
    return list(dict.fromkeys([tokenizer.eod_id, *(added[end] for end in ends)]))


def _with_special_tokens(definition: str, tokens: list[str]) -> str:
    grown = tokenizers.Tokenizer.from_str(definition)
    grown.add_special_tokens(tokens)
    return str(grown.to_str())


def _added_tokens(definition: str) -> dict[str, int]:
    """Those that could mark a turn. Gemma's and Phi's also include runs of white space."""
    added = json.loads(definition)["added_tokens"]
    marks = [t for t in added if t["special"] or t["content"].startswith(("<", "["))]
    return {token["content"]: token["id"] for token in marks}


def _templates_of(definition: str, settings: dict[str, Any], name: str) -> dict[str, ChatTemplate]:
    sources = {"default": settings["chat_template"]}
    if isinstance(settings["chat_template"], list):
        sources = {entry["name"]: entry["template"] for entry in settings["chat_template"]}
    if "default" not in sources:
        raise UserError("The model has chat templates but no default one. Pass --chat-template.")
    variables = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}
    return {
        key: ChatTemplate(source, name, variables, list(_added_tokens(definition)))
        for key, source in sources.items()
        if key in ("default", "tool_use")
    }
