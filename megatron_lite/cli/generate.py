"""`megatron-lite generate`: continue a text, or answer a chat."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megatron_lite.config.parsing.flags import parse_config
from megatron_lite.evaluation.config import GenerateConfig
from megatron_lite.runtime.errors import UserError
from megatron_lite.runtime.text_file import decode_text

if TYPE_CHECKING:
    from megatron_lite.backends.language_model import LanguageModel
    from megatron_lite.evaluation.prompts import Prompt

logger = logging.getLogger(__name__)

# Each with where it came from. That is no key: a JSON array can have them all on one line.
Chats = list[tuple[str, dict[str, Any]]]


def run(argv: Sequence[str]) -> None:
    config = parse_config(GenerateConfig, argv, "generate")
    config.sampling.check()
    if sum(map(bool, [config.prompt, config.prompt_file, config.messages])) > 1:
        raise UserError("Pass only one of --prompt, --prompt-file and --messages.")
    texts = [_read_text(config.prompt_file)] if config.prompt_file else list(config.prompt)
    if any(re.search("[\ud800-\udfff]", text) for text in texts):  # Python's stand-ins for bytes
        raise UserError("--prompt is not UTF-8. Check your terminal's encoding.")
    chats = _chats(config, texts)
    texts = texts or [""]

    from megatron_lite.evaluation.generation import Generator
    from megatron_lite.evaluation.loading import load_model
    from megatron_lite.evaluation.prompts import text_prompt

    model = load_model(config.load)
    if chats:
        prompts = _chat_prompts(chats, model, config.chat_template)
    else:
        encoder_decoder = model.encoder_decoder
        prompts = [text_prompt(model.tokenizer, t, encoder_decoder=encoder_decoder) for t in texts]
    sampling = config.sampling
    wanted = {
        f"{place} {number}": (place, number)
        for place in range(len(prompts))
        for number in range(sampling.num_samples)
    }
    generator = Generator(model, sampling, sampling.temperature_or())
    batches = generator.batches({name: prompts[place] for name, (place, _) in wanted.items()})
    samples = {sample.name: sample for batch in batches for sample in batch}

    if any(sample.forgotten for sample in samples.values()):
        logger.info(
            "The model sees at most %d tokens, so it lost sight of the start.", model.context
        )
    for name, (place, number) in wanted.items():
        sample = samples[name]
        if config.json:
            row = {"task_id": place, "sample": number, "completion": sample.text}
            print(json.dumps(row | {"ended_by": sample.ended_by, "tokens": sample.tokens}))
        else:
            if len(wanted) > 1:
                print(f"--- prompt {place}, sample {number} ---")
            print(sample.text if sample.prompt.decode_reply else texts[place] + sample.text)


def _read_text(name: str) -> str:
    raw = sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes()
    return decode_text(raw, f"--prompt-file {name}")


def _chats(config: GenerateConfig, texts: list[str]) -> Chats:
    """The conversations to answer. Empty for plain text."""
    from megatron_lite.evaluation.rows import read_rows

    if config.messages:
        chats = [(row.place, row.values) for row in read_rows(config.messages)]
    elif config.chat or config.system or config.tools or config.chat_template:
        if not texts:
            raise UserError("A chat needs the user's message: pass --prompt or --messages.")
        chats = [
            (f"Prompt {place}", {"messages": [{"role": "user", "content": text}]})
            for place, text in enumerate(texts)
        ]
    else:
        return []
    shared: dict[str, Any] = {"system": config.system} if config.system else {}
    if config.tools:
        shared["tools"] = [row.values for row in read_rows(config.tools)]
    # A table gives every row each column, so an empty one counts as absent.
    return [
        (place, chat | {key: chat.get(key) or value for key, value in shared.items()})
        for place, chat in chats
    ]


def _chat_prompts(chats: Chats, model: "LanguageModel", template: str | None) -> list["Prompt"]:
    from megatron_lite.evaluation.prompts import ChatPrompts

    renderer = ChatPrompts(model.tokenizer, template, encoder_decoder=model.encoder_decoder)
    prompts = []
    for place, chat in chats:
        try:
            prompts.append(renderer.prompt(chat))
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
    return prompts
