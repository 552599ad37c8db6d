"""Rendering a conversation with an unedited chat template, and finding the assistant's turns.

Templates do not say where turns are, and many render an earlier turn differently once another
follows. So a mark is put at the end of each message. A turn starts where the generation prompt
ends, counted from the mark before it, and stops with the first end-of-turn token after its own.
A mark that does not come out shows that the template dropped something.
"""

import contextlib
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from megatron_lite.chat.encoding import NONCE, Piece, any_of
from megatron_lite.chat.fields import holds_in_order
from megatron_lite.chat.omissions import TEMPLATE_DROPS
from megatron_lite.chat.rows import REASONING_KEYS, Conversation, Message
from megatron_lite.runtime.errors import UserError

Marks = dict[tuple[int, int], int]  # (message, part) -> where its mark ends in the text
_MARK = re.compile(rf"{NONCE}m(\d+)y(\d+)x")
# Trailing space, tags and /no_think, reversed. Templates trim the first and test for the others.
_TRAILING = re.compile(r"(?:\s|>[^<>\s]*<|kniht_?on/)*")
_TAG = re.compile(r"<[^<>\s]+>|\[/?THINK\]")


def _mark(message: int, part: int = 0) -> str:
    """Part 0 of a message is its content, and the others are its tool calls."""
    return f"{NONCE}m{message}y{part}x"


class ChatTemplate:
    def __init__(
        self, source: str, name: str, variables: Mapping[str, str], added_tokens: Sequence[str]
    ) -> None:
        self.source = source
        self._name = name
        self._variables = dict(variables)
        self._token = re.compile(any_of(added_tokens) + r"|<[^<>\s]+>")
        self._null_content = self._string_arguments = False
        self._reasoning_key = REASONING_KEYS[0]

        roles = ["user", "assistant", "user", "assistant"]
        probe = self._render([{"role": r, "content": _mark(i)} for i, r in enumerate(roles)], [])
        gaps = re.split(rf"{NONCE}m\d+y0x", probe)
        if len(gaps) < 5:
            raise self._refusal("leaves out the text of messages")
        # The tokens that frame turns, of which some tokenizers do not flag all as special.
        self.framing = [t for t in added_tokens if t in "".join(gaps[:-2]) and "think" not in t]
        closers = [found[0] for gap in (gaps[-1], gaps[-3]) if (found := self._token.search(gap))]
        self.end_of_turn = closers[0] if closers else self._variables.get("eos_token", "")
        self._closer = re.compile(any_of(closers))
        call_closers = self._fit_tool_calls()
        self._call_closer = re.compile(any_of(closers + call_closers))
        # gpt-oss ends its reasoning with the token that also ends earlier turns.
        after_reasoning = self._fit_reasoning()
        self.turn_ends = closers[:1] + [t for t in closers[1:] if t not in after_reasoning]
        self.stop_tokens = self.turn_ends + call_closers

    def pieces(self, conversation: Conversation, notes: Counter[str]) -> list[Piece]:
        """The rendered conversation, split where the loss starts and stops."""
        tools = conversation.tools
        marked, text, marks = self._render_marked(conversation, notes)
        if _MARK.sub("", text) != self._render(conversation.messages, tools):
            raise self._refusal("rewrites these messages so that their turns cannot be found")

        pieces, done, lost_reasoning = [], 0, False
        for place in conversation.trained:
            start = max(done, self._turn_start(marked, place, tools, text, marks))
            own = max((end for key, end in marks.items() if key[0] == place), default=start)
            later = [end for key, end in marks.items() if key[0] > place and end > own]
            closer = self._call_closer if "tool_calls" in marked[place] else self._closer
            if found := closer.search(text, own, min(later, default=len(text))):
                stop = found.end()
            elif later:
                stop = _agreed_end(self._render(marked[: place + 1], tools), text)
            else:  # Nothing ends the last turn, so the model would never learn to stop.
                text += self.end_of_turn
                stop = len(text)
            inside = {key[0] for key, end in marks.items() if start < end <= stop}
            if any(marked[other]["role"] != "assistant" for other in inside):
                raise self._refusal("puts another role's text inside the assistant's turn")
            pieces += [Piece(text[done:start], False), Piece(text[start:stop], True)]
            done = max(start, stop)
            turn, shows_text = _MARK.sub("", text[start:stop]), (place, 0) in marks
            lost_reasoning |= _lacks_reasoning(turn, conversation.messages[place], shows_text)
        notes[TEMPLATE_DROPS["reasoning"]] += lost_reasoning
        pieces.append(Piece(text[done:], False))
        return [Piece(_MARK.sub("", piece.text), piece.trained) for piece in pieces]

    def prompt(self, conversation: Conversation) -> str:
        """The conversation, followed by the opening of the assistant's next turn."""
        self._render_marked(conversation, Counter())
        return self._render(conversation.messages, conversation.tools, prompt=True)

    def _render_marked(
        self, conversation: Conversation, notes: Counter[str]
    ) -> tuple[list[Message], str, Marks]:
        marked = [_marked(message, place) for place, message in enumerate(conversation.messages)]
        text = self._render(marked, conversation.tools)
        marks = {(int(m[1]), int(m[2])): m.end() for m in reversed(list(_MARK.finditer(text)))}
        self._check_nothing_dropped(conversation, marks, notes)
        return marked, text, marks

    def _turn_start(
        self, marked: list[Message], place: int, tools: list[Any], text: str, marks: Marks
    ) -> int:
        if place == 0:
            opening = self._render([{"role": "assistant", "content": _mark(0)}], tools)
            start = _agreed_end(opening.partition(_mark(0))[0], text)
        else:
            start = _agreed_end(self._render(marked[:place], tools, prompt=True), text)
        if any((end > start) != (key[0] >= place) for key, end in marks.items() if key[0]):
            raise self._refusal("orders these messages so that their turns cannot be found")
        return start

    def _check_nothing_dropped(
        self, conversation: Conversation, marks: Marks, notes: Counter[str]
    ) -> None:
        if conversation.tools and not self._lists_tools:
            raise self._refusal("drops the list of tools")
        dropped = set()
        for place, message in enumerate(conversation.messages):
            calls = message.get("tool_calls", [])
            if any((place, part + 1) not in marks for part in range(len(calls))):
                raise self._refusal("drops tool calls")
            if message["content"].strip() and (place, 0) not in marks:
                if not calls and message["role"] != "system":
                    raise self._refusal(f"drops a message of the role {message['role']}")
                dropped.add(TEMPLATE_DROPS["tool-call-text" if calls else "system"])
        notes.update(dropped)

    def _fit_tool_calls(self) -> list[str]:
        """Find the form in which the template takes a call, and any token that ends only those."""
        schema = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}}
        function = {"name": _mark(9), "description": "Does it.", "parameters": schema}
        tools = [{"type": "function", "function": function}]
        question = {"role": "user", "content": "Do it."}
        call = {"name": _mark(1, 1), "arguments": {"a": "b"}}
        calls = [{"id": "abcdefghi", "type": "function", "function": call}]
        answer = {"role": "assistant", "content": "", "tool_calls": calls}

        # A template that fails on these probes is refused later, if the data has tools at all.
        self._lists_tools = False
        with contextlib.suppress(UserError):
            self._lists_tools = _mark(9) in self._render([question], tools)
        for form in [(False, False), (False, True), (True, False), (True, True)]:
            self._null_content, self._string_arguments = form
            with contextlib.suppress(UserError):
                if tail := self._render([question, answer], tools).partition(_mark(1, 1))[2]:
                    last = self._token.findall(tail)[-1:]
                    return [token for token in last if not token.startswith("</")]
        self._null_content = self._string_arguments = False
        return []

    def _fit_reasoning(self) -> str:
        """Find the key under which the template reads reasoning, and what it puts after that."""
        chat = [
            {"role": "user", "content": "Why?"},
            {"role": "assistant", "content": _mark(1), "reasoning_content": _mark(1, 1)},
        ]
        for key in REASONING_KEYS:
            self._reasoning_key = key
            with contextlib.suppress(UserError):
                if tail := self._render(chat, []).partition(_mark(1, 1))[2]:
                    return tail.partition(_mark(1))[0]
        self._reasoning_key = REASONING_KEYS[0]
        return ""

    def _render(self, messages: list[Message], tools: list[Any], *, prompt: bool = False) -> str:
        # This is what apply_chat_template calls. It renders in Jinja's sandbox.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            rendered, _ = render_jinja_template(
                [[self._in_accepted_form(message) for message in messages]],
                tools=tools or None,
                chat_template=self.source,
                add_generation_prompt=prompt,
                **self._variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            cause = _MARK.sub("", f"{type(error).__name__}: {error}")
            raise self._refusal(f"fails ({cause})") from error
        return str(rendered[0])

    def _in_accepted_form(self, message: Message) -> Message:
        if "reasoning_content" in message:
            message = message | {self._reasoning_key: message["reasoning_content"]}
        if "tool_calls" not in message:
            return message
        if self._null_content and not message["content"]:
            message = message | {"content": None}
        if self._string_arguments:
            calls = [
                _changed(c, arguments=json.dumps(c["function"]["arguments"], ensure_ascii=False))
                for c in message["tool_calls"]
            ]
            message = message | {"tool_calls": calls}
        return message

    def _refusal(self, fault: str) -> UserError:
        return UserError(
            f"{self._name} {fault}. Pass --chat-template builtin (ChatML, which takes tools and "
            "any order of turns), or --chat-template FILE with a template of your own."
        )


def _changed(call: dict[str, Any], **fields: str) -> dict[str, Any]:
    return call | {"function": call["function"] | fields}


def _marked(message: Message, place: int) -> Message:
    marked, content = dict(message), message["content"]
    if content.strip():
        trailing = _TRAILING.match(content[::-1])
        end = len(content) - (trailing.end() if trailing else 0) or len(content.rstrip())
        if end <= content.rfind("</think>"):  # Templates drop what comes before that tag.
            end = len(content.rstrip())
        marked["content"] = content[:end] + _mark(place) + content[end:]
    if "tool_calls" in message:
        marked["tool_calls"] = [
            _changed(call, name=call["function"]["name"] + _mark(place, part))
            for part, call in enumerate(message["tool_calls"], start=1)
        ]
    return marked


def _lacks_reasoning(turn: str, message: Message, shows_text: bool) -> bool:
    """Whether a rendered turn lacks the reasoning field, or text between the content's tags."""
    wanted = [message.get("reasoning_content", "")]
    if shows_text and message["content"] not in turn and _TAG.search(message["content"]):
        wanted += _TAG.split(message["content"])
    # Templates are free with white space.
    return not holds_in_order("".join(turn.split()), ("".join(text.split()) for text in wanted))


def _agreed_end(opening: str, text: str) -> int:
    """Where `opening`, a rendering of the first messages, ends in the rendering of them all."""
    if text.startswith(opening):
        return len(opening)
    shared = [mark for mark in _MARK.finditer(opening) if mark[0] in text]
    anchor = shared[-1][0] if shared else ""
    start = text.find(anchor) + len(anchor)
    rest = opening[opening.find(anchor) + len(anchor) :]
    differing = (at for at, letter in enumerate(rest) if not text.startswith(letter, start + at))
    agreed = rest[: next(differing, len(rest))]
    # Two different tags agree on their first letters, and a tag must not be split.
    return start + len(agreed if agreed == rest else re.sub(r"<[^<>\s]*$", "", agreed))
