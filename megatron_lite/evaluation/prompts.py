"""From text or a conversation to the tokens that the model continues."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron_lite.chat.examples import ExampleMaker
from megatron_lite.chat.rows import read_conversation
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.runtime.errors import UserError
from megatron_lite.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    stop_texts: tuple[str, ...] = ()
    end_tokens: frozenset[int] = frozenset()
    held_back: str = ""  # the end of the prompt's text, which the model is left to write itself
    # Set where the new tokens are a reply, and not more of the prompt's own text.
    decode_reply: Callable[[Sequence[int]], str] | None = None


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """How far two sequences agree from their start."""
    if second[: len(first)] == first:
        return len(first)
    pairs = enumerate(zip(first, second, strict=False))
    return next((place for place, (a, b) in pairs if a != b), len(second))


def text_prompt(
    tokenizer: Tokenizer,
    text: str,
    *,
    encoder_decoder: bool,
    stop_texts: tuple[str, ...] = (),
    likely_continuation: str = "",
) -> Prompt:
    tokens = tokenizer.encode(text)
    start = [tokenizer.bos_id] if tokenizer.adds_bos and tokenizer.bos_id is not None else []
    if encoder_decoder:
        source = [*start, *tokens, tokenizer.eod_id]
        return Prompt(source, stop_texts, decode_reply=tokenizer.decode)
    held_back = ""
    if likely_continuation:
        # Many tokenizers join a newline to the indentation after it. A prompt that ends in the bare
        # newline would tell the model that no indentation follows.
        shared = tokens[: shared_length(tokens, tokenizer.encode(text + likely_continuation))]
        held_back = tokenizer.decode(tokens)[len(tokenizer.decode(shared)) :]
        tokens = shared
    # With nothing to go on, the model starts a document: what it saw before one was an EOD.
    return Prompt([*start, *tokens] or [tokenizer.eod_id], stop_texts, held_back=held_back)


def has_chat_template(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.to_hf().chat_template)


class ChatPrompts:
    """Renders conversations with fine-tuning's own code, so a model sees what it was trained on."""

    def __init__(
        self, tokenizer: Tokenizer, template: str | None, *, encoder_decoder: bool
    ) -> None:
        if template is None and not encoder_decoder and not has_chat_template(tokenizer):
            raise UserError(
                "This model has no chat template. Prompt it with plain text, or pass "
                "--chat-template FILE."
            )
        config = FinetuneConfig(chat_template=template)
        self._maker = ExampleMaker(tokenizer, config, encoder_decoder=encoder_decoder)
        if self._maker.tokenizer.vocab_size > tokenizer.vocab_size:
            raise UserError(
                f"--chat-template {template} needs tokens that this model has never seen. "
                "Fine-tune it with that template first."
            )
        # Some templates mark a tool call with a control token, which has to stay in the reply.
        self._decode = tokenizer.decode if encoder_decoder else self._maker.encoder.decode

    def prompt(self, row: Mapping[str, Any]) -> Prompt:
        """`row` is in any form of fine-tuning's. An answer at its end is for the model to give."""
        chat = read_conversation(row)
        if chat.messages and chat.messages[-1]["role"] == "assistant":
            row = {"messages": chat.messages[:-1], "tools": chat.tools}
        ends = frozenset(self._maker.end_of_turn_ids)
        stops = tuple(self._maker.end_of_turn_texts)
        return Prompt(self._maker.prompt(row), stops, end_tokens=ends, decode_reply=self._decode)
