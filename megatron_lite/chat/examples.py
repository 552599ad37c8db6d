"""Rows to examples: their tokens, and which of those carry loss."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_lite.chat import fields
from megatron_lite.chat.catalog import RowSource
from megatron_lite.chat.encoding import ControlledEncoder, Piece, SentencePieceEncoder
from megatron_lite.chat.omissions import (
    TEMPLATE_DROPS,
    UNCLEAR_MARK,
    UNUSED_FIELD,
    refuse_omissions,
)
from megatron_lite.chat.rows import (
    Conversation,
    FieldMismatch,
    Message,
    Row,
    as_text,
    read_conversation,
    without,
)
from megatron_lite.chat.template import ChatTemplate
from megatron_lite.chat.template_choice import choose_templates, stop_ids
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.config.sections.finetune import FinetuneConfig
from megatron_lite.corpus.records import RecordReader, with_separator
from megatron_lite.runtime.errors import UserError, listed
from megatron_lite.tokenizer import Tokenizer
from megatron_lite.tokenizer.base import digest
from megatron_lite.tokenizer.sentencepiece_model import SentencePieceModel

NOTHING_TO_LEARN = "dropped, with nothing to learn"
EXCLUDED = "dropped, marked as not to be learned"
CUT = "cut to --seq-length"
PROMPT_TOO_LONG = "dropped, with a prompt longer than --seq-length"
EMPTY_PROMPT = "with an empty prompt"


@dataclass(frozen=True)
class Example:
    """For an encoder-decoder, the untrained tokens are the source and the others the target."""

    tokens: NDArray[np.int64]
    mask: NDArray[np.bool_]
    digest: int = 0  # of the content, however it is rendered: it decides what is held out


def empty_source(name: str) -> UserError:
    return UserError(f"{name} is empty: it has no rows. Write it again, or name other data.")


class ExampleMaker:
    """Renders and tokenizes rows. `tokenizer` is the one given, with any template we installed.

    With `add_end_token`, an end-of-turn marker that is no token becomes one, for training.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        config: FinetuneConfig,
        *,
        encoder_decoder: bool = False,
        add_end_token: bool = False,
    ) -> None:
        own, tokenizer = tokenizer, tokenizer.as_json()
        self._marker, self._drop = config.response_template, config.drop_fields
        self._encoder_decoder, self.may_drop = encoder_decoder, config.template_may_drop
        if self._marker is not None and not self._marker.strip():
            raise UserError("--response-template is empty. Give the text that precedes an answer.")
        if encoder_decoder and config.chat_template not in (None, "none"):
            raise UserError("An encoder-decoder takes no --chat-template. Leave the flag out.")
        if self._marker and config.chat_template:
            raise UserError("--response-template is for plain text: leave --chat-template out.")
        self._templates: dict[str, ChatTemplate] = {}
        if not (self._marker or encoder_decoder):
            tokenizer, self._templates = choose_templates(
                tokenizer, config.chat_template, add_end_token=add_end_token
            )

        framing = [token for template in self._templates.values() for token in template.framing]
        self.encoder: ControlledEncoder
        if isinstance(own, SentencePieceModel) and own.why_no_json:
            self.encoder = SentencePieceEncoder(own, *tokenizer.hf_form())
            tokenizer = self.encoder.model
        else:
            self.encoder = ControlledEncoder(tokenizer.hf_form()[0], framing)
        self.tokenizer: Tokenizer = tokenizer
        self._bos = self.encoder.spelling(tokenizer.bos_id) if tokenizer.adds_bos else ""
        self._eos = self.encoder.spelling(tokenizer.eod_id)
        self.end_of_turn_ids = set(stop_ids(tokenizer, self._templates))
        # A template that the model was not tuned with may end turns with text that is no token.
        ends = {end for template in self._templates.values() for end in template.turn_ends}
        self.end_of_turn_texts = tuple(sorted(ends - self.encoder.control_ids.keys()))
        # All that the tokens depend on, beside the rows.
        templates = [template.source for template in self._templates.values()]
        self.settings = [tokenizer.identity, self._marker, encoder_decoder, templates, self._drop]

    def read(
        self, source: RowSource, reading: ReadingConfig, notes: Counter[str], *, strict: bool = True
    ) -> Iterator[Example]:
        """Unless `strict`, content that is left out is only counted."""
        # With --response-template, each document of a text file is an example.
        reader, has_rows = RecordReader(with_separator(reading, self.tokenizer)), False
        for number, record in enumerate(source.records(reader)):
            has_rows |= not record.is_empty_file
            own: Counter[str] = Counter()
            try:
                example = self.make(source.shape(record), own)
            except UserError as error:
                if isinstance(error, FieldMismatch) and number == 0 and not reader.skips:
                    # Skipping is no advice here: it would most likely skip every row.
                    raise UserError(f"{record.where}: {error}") from None
                reader.bad_line(record.where, str(error).removesuffix("."))
                continue
            notes.update(+own)
            if example is not None:
                if strict:
                    refuse_omissions(+own, self.may_drop, record.where)
                yield example
        if not has_rows and not reader.counts["bad lines"]:
            raise empty_source(source.location)
        notes["skipped as unreadable"] += reader.counts["bad lines"]

    def make(self, row: Row, notes: Counter[str]) -> Example | None:
        """None where the row has nothing to learn."""
        if self._marker:
            row = without(row, self._drop)
            pieces, content = self._split_at_marker(row, self._marker), row["text"]
            is_excluded = fields.is_excluded(row)
            pieces = [] if is_excluded else pieces
            remarks = [UNCLEAR_MARK + name for name in fields.unclear_marks(row)]
        else:
            conversation = read_conversation(row, self._drop)
            pieces, is_excluded = self._render(conversation, notes), conversation.has_excluded
            content = [conversation.messages, conversation.tools]
            remarks = [UNCLEAR_MARK + name for name in conversation.unclear]
            remarks += [UNUSED_FIELD + name for name in conversation.unused]
            remarks += [EMPTY_PROMPT] * conversation.has_empty_prompt
        example = self._encode(pieces) if pieces else None
        if example is None or not example.mask.any():
            notes[EXCLUDED if is_excluded else NOTHING_TO_LEARN] += 1
            return None
        notes.update(remarks)
        return Example(example.tokens, example.mask, int(digest(content), 16) >> 1)

    @property
    def advice(self) -> str:
        """What a row needs in order to have something to learn."""
        if self._marker:
            advice = f"A row needs text after --response-template {self._marker!r}, as spelled."
            return advice + r" For a newline, type $'\n' in the shell." * (r"\n" in self._marker)
        return "A row needs a response, or a message from the assistant."

    def prompt(self, row: Row) -> list[int]:
        """The tokens from which a model trained on such rows writes the next answer."""
        conversation, template = self._escape(read_conversation(row))
        if template:
            text = template.prompt(conversation)
        else:
            end = self._eos if self._encoder_decoder else ""
            text = _joined(conversation.messages) + end
        return list(self._encode_text([Piece(text, False)]).tokens.tolist())

    def length(self, example: Example) -> int:
        """The least --seq-length that holds it up to its end token."""
        trained = np.flatnonzero(example.mask)
        first, last = int(trained[0]), int(trained[-1])
        # A decoder's last token is only ever a label.
        return max(first, last + 1 - first) if self._encoder_decoder else last

    def fit(self, example: Example, seq_length: int, notes: Counter[str]) -> Example | None:
        """As much of the example as fits a row. An answer is never trained without its prompt."""
        if self.length(example) <= seq_length:
            return example
        first = int(example.mask.argmax())
        if first > seq_length:
            notes[PROMPT_TOO_LONG] += 1
            return None
        notes[CUT] += 1
        stop = seq_length + (first if self._encoder_decoder else 1)
        return Example(example.tokens[:stop], example.mask[:stop], example.digest)

    def describe(self, example: Example) -> dict[str, Any]:
        """The text and its trained stretches, decoded from the very tokens that the model gets."""
        edges = np.flatnonzero(np.diff(example.mask, prepend=False, append=False)).tolist()
        text = self.encoder.decode(example.tokens.tolist())
        # Decoded in context, because some tokenizers drop the space that a text starts with.
        bounds = [len(self.encoder.decode(example.tokens[:edge].tolist())) for edge in edges]
        spans = [list(span) for span in zip(bounds[::2], bounds[1::2], strict=True)]
        return {"text": text, "trained": [text[a:b] for a, b in spans], "spans": spans}

    def _encode(self, pieces: list[Piece]) -> Example:
        if not self._encoder_decoder:
            return self._encode_text(pieces)
        source = self._encode_text([Piece(pieces[0].text + self._eos, False)]).tokens
        tokens = np.concatenate([source, self._encode_text(pieces[1:]).tokens])
        return Example(tokens, np.arange(len(tokens)) >= len(source))

    def _encode_text(self, pieces: list[Piece]) -> Example:
        tokens, mask = self.encoder.encode(pieces)
        if self._bos and not self._templates:
            # As an id: after a BOS in the text, SentencePiece would not add its opening space.
            tokens, mask = np.r_[self.tokenizer.bos_id, tokens], np.r_[False, mask]
        mask[:1] = False  # Nothing comes before the first token to predict it from.
        return Example(tokens, mask)

    def _split_at_marker(self, row: Row, marker: str) -> list[Piece]:
        if "text" not in row:
            raise FieldMismatch(
                f"--response-template looks in the key text, but the row has {listed(row, 10)}. "
                "Chats and rows with a prompt and a response need no --response-template."
            )
        text = as_text(row["text"], "text")
        # A marker with a control token in it shows that a template has rendered the text already.
        rendered = self.encoder.has_control(marker)
        if rendered:
            text = text.rstrip()
        prompt, found, response = text.removeprefix(self._bos).rpartition(marker)
        response = response.removesuffix(self._eos)
        if not found or not response.strip():
            return []
        texts = [prompt + marker, response]
        return self._plain(*(texts if rendered else self.encoder.escape(texts)))

    def _plain(self, prompt: str, response: str) -> list[Piece]:
        return [Piece(prompt, False), Piece(response + self._eos, True)]

    def _render(self, conversation: Conversation, notes: Counter[str]) -> list[Piece]:
        if not conversation.trained:
            return []
        conversation, template = self._escape(conversation)
        if template:
            return template.pieces(conversation, notes)
        last = conversation.trained[-1]
        notes["trained on the last of several answers"] += len(conversation.trained) > 1
        messages = conversation.messages
        notes[TEMPLATE_DROPS["reasoning"]] += bool(messages[last].get("reasoning_content"))
        return self._plain(_joined(messages[:last]), messages[last]["content"])

    def _escape(self, conversation: Conversation) -> tuple[Conversation, ChatTemplate | None]:
        """The conversation with its typed control tokens disarmed, and the template for it."""
        messages, tools = self.encoder.escape([conversation.messages, conversation.tools])
        template = self._templates.get("tool_use" if tools else "", self._templates.get("default"))
        if not template and (tools or any("tool_calls" in message for message in messages)):
            raise UserError(
                "tools need a chat template, which an encoder-decoder or --chat-template none "
                "does without. Use a decoder with --chat-template builtin."
            )
        return Conversation(messages, conversation.trained, tools), template


def _joined(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages)
