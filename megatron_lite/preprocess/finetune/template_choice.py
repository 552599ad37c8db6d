"""Which chat template a run uses, and the tokenizer that carries it into the export."""

import json
import logging
from pathlib import Path

import tokenizers

from megatron_lite.preprocess.finetune.template import ChatTemplate
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.huggingface import JsonTokenizer

logger = logging.getLogger(__name__)

BUILTIN_TEMPLATE = Path(__file__).with_name("chatml.jinja")


def choose_templates(
    tokenizer: Tokenizer, choice: str | None
) -> tuple[Tokenizer, dict[str, ChatTemplate]]:
    """The templates by name: 'default', and for some models 'tool_use'. None for 'none'."""
    definition, given = tokenizer.hf_form()
    if choice is None and given.get("chat_template"):
        return tokenizer, _templates_of(tokenizer, "the model's chat template")
    settings = {key: value for key, value in given.items() if key != "chat_template"}
    if choice == "none":  # A template left in would have `generate` and `evaluate` prompt with it.
        plain = JsonTokenizer(definition, settings, tokenizer.name)
        return (tokenizer if settings == given else plain), {}

    if choice is None or choice == "builtin":
        if choice is None:
            logger.info("The model has no chat template, so it gets the built-in ChatML one.")
        grown = tokenizers.Tokenizer.from_str(definition)
        grown.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        definition = grown.to_str()
        bos = "{{- bos_token -}}\n" if tokenizer.adds_bos else ""
        settings["chat_template"] = bos + BUILTIN_TEMPLATE.read_text(encoding="utf-8")
    else:
        settings["chat_template"] = _read_template(Path(choice))
    tokenizer = JsonTokenizer(definition, settings, tokenizer.name)
    templates = _templates_of(tokenizer, f"--chat-template {choice or 'builtin'}")

    end = templates["default"].end_of_turn
    if end not in _added_tokens(definition):
        logger.warning(
            "The chat template ends turns with %s, which is not a token of this tokenizer, so "
            "generation will not stop there. --chat-template builtin adds the tokens it needs.",
            end,
        )
    elif "eos_token" not in settings["chat_template"]:
        # Generation has to stop where the new template ends a turn.
        tokenizer = JsonTokenizer(definition, settings | {"eos_token": end}, tokenizer.name)
    return tokenizer, templates


def _read_template(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"--chat-template takes builtin, none or a Jinja file; {path} cannot be read: {error}"
        ) from None


def _added_tokens(definition: str) -> list[str]:
    """Those that could mark a turn. Gemma's and Phi's also include runs of white space."""
    added = json.loads(definition)["added_tokens"]
    return [t["content"] for t in added if t["special"] or t["content"].startswith(("<", "["))]


def _templates_of(tokenizer: Tokenizer, name: str) -> dict[str, ChatTemplate]:
    definition, settings = tokenizer.hf_form()
    sources = {"default": settings["chat_template"]}
    if isinstance(settings["chat_template"], list):
        sources = {entry["name"]: entry["template"] for entry in settings["chat_template"]}
    if "default" not in sources:
        raise UserError("The model has chat templates but no default one. Pass --chat-template.")
    variables = {k: v for k, v in settings.items() if k.endswith("_token") and isinstance(v, str)}
    return {
        key: ChatTemplate(source, name, variables, _added_tokens(definition))
        for key, source in sources.items()
        if key in ("default", "tool_use")
    }
