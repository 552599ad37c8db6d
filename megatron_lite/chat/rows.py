"""The forms that fine-tuning rows come in, each read into one form: a conversation."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from megatron_lite.chat import fields
from megatron_lite.corpus import json_stream
from megatron_lite.corpus.texts import is_null
from megatron_lite.runtime.errors import UserError, listed

Row = Mapping[str, Any]
Message = dict[str, Any]

CHAT_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("instruction", "prompt", "question", "input")
RESPONSE_KEYS = ("response", "completion", "output", "answer")
SYSTEM_KEYS = ("system", "system_prompt")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Not read, since they could mean other things, but a YAML file is suggested for them.
_LIKELY_KEYS = (
    (*PROMPT_KEYS, "query", "problem", "inputs"),
    (*RESPONSE_KEYS, "solution", "target", "targets"),
)
_CONTENT_KEYS = ("content", "value")
_COPY_LENGTH = 20  # A shorter text may be part of another by chance.
ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "function_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response"),
}
_ROLE_OF = {spelling: role for role, spellings in ROLES.items() for spelling in spellings}


@dataclass(frozen=True)
class Conversation:
    """Messages in transformers' form: text content, and tool calls whose arguments are objects."""

    messages: list[Message]
    trained: list[int]  # the places in `messages` that carry loss
    tools: list[dict[str, Any]] = field(default_factory=list)
    has_excluded: bool = False  # whether a mark keeps an answer from being trained
    unused: tuple[str, ...] = ()  # fields with content that is in no message
    unclear: tuple[str, ...] = ()  # marks that we cannot follow

    @property
    def has_empty_prompt(self) -> bool:
        """Whether a trained answer follows a user's message that has no text."""
        before = (self.messages[at - 1] for at in self.trained if at)
        return any(each["role"] == "user" and not each["content"].strip() for each in before)


class FieldMismatch(UserError):
    """A row lacks the fields that are looked for, as all the rows of its data set may."""


def is_conversation(row: Row) -> bool:
    """Pairs that we cannot read count, so that they are refused as such and not as plain text."""
    return bool(_chat_key(row) or _has_pair(row) or _is_preference(row) or _likely_pair(row))


def read_conversation(row: Row, drop: Collection[str] = ()) -> Conversation:
    """`drop` names fields, of the row or of its messages, that are read as if they were absent."""
    row = without(row, drop)
    chat_key = _chat_key(row)
    if not chat_key and not _has_pair(row):
        raise FieldMismatch(_explain_keys(row))
    if chat_key:
        context, rest = [], _objects(row[chat_key], chat_key)
    else:
        context, rest = [*_history(row), *_prompt(row)], _response(row)
    given = [without(raw, drop) for raw in [*context, *rest]]
    messages = [_message(raw) for raw in given]
    answers = [at for at in range(len(context), len(given)) if _can_be_learned(messages[at])]
    trained = [] if fields.is_excluded(row) else answers
    trained = [at for at in trained if not fields.is_excluded(given[at])]
    unclear = fields.unclear_marks(row) + [m for at in trained for m in _marks(given[at], drop)]
    unused = [name for pair in zip(given, messages, strict=True) for name in _unused(*pair)]

    system = as_text(_first_value(row, SYSTEM_KEYS), "system")
    if system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
        trained = [at + 1 for at in trained]
    tools_key = "tools" if row.get("tools") else "functions"
    tools = [_wrapped(tool, "tool") for tool in _objects(row.get(tools_key), "tools")]
    # A whole chat's title only labels it, while a question's may be part of the question.
    read = [chat_key, "title"] if chat_key else [*_prompt_keys(row), _first_key(row, RESPONSE_KEYS)]
    if not chat_key and isinstance(row.get("history"), list):
        read.append("history")
    unused += fields.unused_content(without(row, [*read, tools_key]), _texts(messages))
    return Conversation(
        messages,
        trained,
        tools,
        has_excluded=len(trained) < len(answers),
        unused=tuple(dict.fromkeys(unused)),
        unclear=tuple(dict.fromkeys(unclear)),
    )


def without(row: Row, names: Collection[str | None]) -> dict[str, Any]:
    """Also with None for NaN."""
    kept = ((name, value) for name, value in row.items() if name not in names)
    return {name: None if is_null(value) else value for name, value in kept}


def as_text(value: Any, name: str) -> str:
    """A field's text. Content parts are joined, and numbers (often answers) are spelled out."""
    if is_null(value):
        return ""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float):
        return json.dumps(value)
    if isinstance(value, list):
        return "".join(_part_text(part, name) for part in value)
    raise UserError(f"{name} must be text or a list of text parts, not {value!r:.80}.")


def as_json(value: Any, name: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError:  # A table also has types such as bytes and dates.
        raise UserError(
            f"{name} holds {value!r:.80}, which JSON cannot hold. Store it as text."
        ) from None


def _part_text(part: Any, name: str) -> str:
    text = part.get("text") if isinstance(part, dict) else None
    if not isinstance(text, str):
        raise UserError(
            f"{name} holds {part!r:.80}. Only parts like "
            '{"type": "text", "text": "..."} can be trained on.'
        )
    return text


def _first_key(row: Row, keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if row.get(key) is not None), None)


def _first_value(row: Row, keys: tuple[str, ...]) -> Any:
    key = _first_key(row, keys)
    return None if key is None else row[key]


def _chat_key(row: Row) -> str | None:
    """These keys may also hold a thread's name or a count of its messages."""
    for key in CHAT_KEYS:
        chat = row.get(key)
        if isinstance(chat, list) or (isinstance(chat, str) and chat.lstrip().startswith("[")):
            return key
    return None


def _has_pair(row: Row) -> bool:
    return bool(_first_key(row, PROMPT_KEYS)) and any(key in row for key in RESPONSE_KEYS)


def _is_preference(row: Row) -> bool:
    return "chosen" in row and "rejected" in row and "text" not in row


def _likely_pair(row: Row) -> tuple[str, ...] | None:
    """The keys of a prompt and a response under other names, such as MATH's."""
    keys = {key.lower(): key for key, value in row.items() if value is not None}
    pair = tuple(keys[name] for names in _LIKELY_KEYS for name in [_first_key(keys, names)] if name)
    return pair if len(pair) == 2 and "text" not in row else None


def _explain_keys(row: Row) -> str:
    if _is_preference(row):
        return (
            "the row is a preference pair (chosen and rejected), and there is no preference "
            "training. To fine-tune on the chosen side, describe the data set in a YAML file with "
            "`fields: {response: chosen}`, or `{messages: chosen}` if that is the whole chat."
        )
    if pair := _likely_pair(row):
        return (
            f"the row has the keys {listed(row, 10)}. To fine-tune on it, give --train-data a "
            f"YAML file with the lines `path: FILE` and `fields: {{prompt: {pair[0]}, response: "
            f"{pair[1]}}}`. To train on it as plain text, name the fields with --json-keys."
        )
    return (
        f"the row has the keys {listed(row, 10) or '(none)'}, and not messages, conversations, "
        "prompt and response, or instruction and output. For plain text pass "
        "--response-template, and for other fields describe the data set in a YAML file."
    )


def _is_message_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(m, dict) and "role" in m for m in value)


def _history(row: Row) -> list[Message]:
    """The earlier turns that Alpaca-style rows keep as [prompt, response] pairs."""
    history = row.get("history")
    if not isinstance(history, list):
        return []
    if _is_message_list(history):
        return _objects(history, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"history must hold [prompt, response] pairs, not {history!r:.80}.")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _prompt_keys(row: Row) -> list[str]:
    """A prompt may come in parts, such as an instruction and a question, or Dolly's context."""
    keys = [key for key in (*PROMPT_KEYS, "context") if row.get(key) is not None]
    return next(([key] for key in keys if _is_message_list(row[key])), keys)


def _prompt(row: Row) -> list[Message]:
    keys = _prompt_keys(row)
    if _is_message_list(row[keys[0]]):
        return _objects(row[keys[0]], keys[0])
    parts = {key: as_text(row[key], key) for key in keys}
    for key in ("question", "instruction", "prompt"):  # One is often a dressed-up copy of another.
        others = (parts.get(other, "") for other in PROMPT_KEYS[:3] if other != key)
        text = parts.get(key, "").strip()
        if any(text in other if len(text) >= _COPY_LENGTH else text == other for other in others):
            parts.pop(key, None)
    return [{"role": "user", "content": "\n\n".join(filter(str.strip, parts.values()))}]


def _response(row: Row) -> list[Message]:
    key = _first_key(row, RESPONSE_KEYS)
    if key and _is_message_list(row[key]):
        return _objects(row[key], key)
    return [{"role": "assistant", "content": as_text(row[key], key) if key else ""}]


def _message(raw: Message) -> Message:
    spelling = str(raw.get("role") or raw.get("from")).strip().lower()
    if spelling not in _ROLE_OF:
        raise UserError(f"the message {raw!r:.80} needs a role among {', '.join(ROLES)}.")
    role = _ROLE_OF[spelling]
    content = _first_value(raw, _CONTENT_KEYS)
    calls = raw.get("tool_calls") or raw.get("function_call")
    if spelling == "function_call":
        content, calls = None, content
    elif not calls and len(raw) > 1 and "content" not in raw and "value" not in raw:
        raise UserError(f"the message {raw!r:.80} needs its text under the key content.")
    if role == "tool" and _is_structured(content):
        content = as_json(content, "content")

    message: Message = {"role": role, "content": as_text(content, "content")}
    message |= {key: raw[key] for key in ("name", "tool_call_id") if raw.get(key)}
    if reasoning := _first_key(raw, REASONING_KEYS):
        message["reasoning_content"] = as_text(raw[reasoning], reasoning)
    if tool_calls := [_tool_call(call) for call in _objects(calls, "tool_calls")]:
        message["tool_calls"] = tool_calls
    return message


def _texts(messages: list[Message]) -> list[str]:
    return [m[key] for m in messages for key in ("content", "reasoning_content") if m.get(key)]


def _unused(raw: Message, message: Message) -> list[str]:
    read = ["role", "from", "tool_calls", "function_call", _first_key(raw, _CONTENT_KEYS)]
    return fields.unused_content(without(raw, read), _texts([message]))


def _marks(raw: Message, drop: Collection[str]) -> list[str]:
    """The unclear marks of an answer, and any that exclude only one of its parts."""
    content = _first_value(raw, _CONTENT_KEYS)
    names = fields.unclear_marks(raw)
    for part in content if isinstance(content, list) else []:
        marks = without(part, drop).items()
        names += fields.unclear_marks(dict(marks))
        names += [name for name, value in marks if fields.is_excluded({name: value})]
    return names


def _is_structured(content: Any) -> bool:
    if isinstance(content, list):
        return not all(isinstance(part, dict) and part.get("type") == "text" for part in content)
    return isinstance(content, dict)


def _can_be_learned(message: Message) -> bool:
    return message["role"] == "assistant" and bool(
        message["content"].strip() or message.get("tool_calls")
    )


def _tool_call(raw: dict[str, Any]) -> dict[str, Any]:
    function = _wrapped(raw, "tool call")["function"]
    arguments = _decoded(function.get("arguments") or function.get("parameters") or {}, "arguments")
    if not isinstance(arguments, dict):
        raise UserError(f"a tool call's arguments must be an object, not {arguments!r:.80}.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return call | ({"id": raw["id"]} if raw.get("id") else {})


def _wrapped(raw: dict[str, Any], name: str) -> dict[str, Any]:
    """A tool or call in OpenAI's wrapping, which is the one that templates expect."""
    wrapped = raw if "function" in raw else {"type": "function", "function": raw}
    function = _decoded(wrapped["function"], name)
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UserError(f"the {name} {raw!r:.80} has no name.")
    return wrapped | {"function": function}


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = _decoded(value or [], name)
    items = value if isinstance(value, list) else [value]
    if name in CHAT_KEYS and any(isinstance(m, str) and "{" not in m[:20] for m in items):
        raise UserError(
            f"{name} holds texts without roles. Write each as "
            '{"role": "user", "content": "..."}, or with the role assistant.'
        )
    items = [_decoded(item, name) for item in items]
    if not all(isinstance(item, dict) for item in items):
        raise UserError(f"{name} must be a list of objects, not {value!r:.80}.")
    return items


def _decoded(value: Any, name: str) -> Any:
    """Objects often travel as JSON strings, because table formats cannot hold varying schemas."""
    if not isinstance(value, str):
        return value
    try:
        return json_stream.parse(value)
    except ValueError as error:
        raise UserError(f"{name} holds {value!r:.80}: {json_stream.reason(error)}.") from None
