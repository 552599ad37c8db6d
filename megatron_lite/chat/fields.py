"""What the other fields of a row or message are: marks that steer the loss, content or metadata."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# False or 0 under these names says "do not learn this".
_LEARN = {
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask", "has_loss"),
    *("compute_loss", "calculate_loss", "train", "training", "trainable", "learn"),
    *("train_detail", "training_detail", "kto_tag", "desirable"),
}
# True or 1 says it under these.
_SKIP = {"masked", "ignore", "ignore_loss", "no_loss", "skip"}
_GRADES = {"correct", "is_correct"}
MARKS = frozenset({*_LEARN, *_SKIP, *_GRADES, "label", "mask"})
_SPELLED = {"true": True, "yes": True, "false": False, "no": False}

# By the last word of a field's name. A name in neither list is judged by its value.
_METADATA = re.compile(
    r"(u?u?id|idx|index|key|hash|source|src|origin|dataset|subset|split|url|link|path|file(name)?"
    r"|licen[cs]e|lang(uage)?|categor(y|ie)|topic|subject|domain|task|type|kind|tag|level|label"
    r"|difficulty|quality|score|rating|author|name|model|generator|version|date|time(stamp)?|at"
    r"|meta(data)?|info|stat)s?"
)
_CONTENT = re.compile(
    r"(text|content|value|prompt|instruction|question|query|input|context|passage|document|system"
    r"|history|choice|option|hint|response|completion|output|answer|solution|reasoning|thinking"
    r"|thought|rationale|explanation|code|schema|table|refusal|image|audio|video"
    r"|problem|expression|equation|formula|smiles|sentence|ending|distractor"
    r"|(op)?[a-e])s?"  # the options of a multiple-choice question
)
_LAST_WORD = re.compile(r"([A-Z]?[a-z]+|[A-Z]+)[^A-Za-z]*$")
# Two words, a clause of a script that puts no spaces between them, or a calculation.
_PROSE = re.compile(
    r"[^\W\d]\W?\s+\W?[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{6}|[\w)]( ?[*^] ?| [+=] )[\w(]"
)
# These say where a row is from or of what kind, or else hold the text to translate or work on.
_NAME_OR_TEXT = {"source", "src", "task"}
_NAME_WORDS = 12  # More are a text.
_SENTENCE_END = re.compile(r"(\s\S*[^\W\d][.?!]|[\u3002\uff01\uff1f])\W?$")


def _verdict(name: str, value: Any) -> bool | None:
    """Whether a mark lets the text be learned, or None if it could mean either or a part."""
    if name in MARKS and isinstance(value, str):
        word = value.strip().lower()
        value = float(word) if re.fullmatch(r"-?\d+(\.\d+)?", word) else _SPELLED.get(word)
    if value is None or value == [] or name not in MARKS:
        return True
    if name == "label":  # Of KTO, unless it is a class.
        is_unclear = isinstance(value, int | float) and value <= 0
        return value if isinstance(value, bool) else None if is_unclear else True
    if name in _GRADES:
        return True if value else None
    if name == "mask" or value not in (0, 1):  # Trainers differ on whether a mask of 1 trains.
        return None
    return bool(value) != (name in _SKIP)


def is_excluded(fields: Mapping[str, Any]) -> bool:
    return any(_verdict(name, fields[name]) is False for name in MARKS & fields.keys())


def unclear_marks(fields: Mapping[str, Any]) -> list[str]:
    return [name for name, value in fields.items() if _verdict(name, value) is None]


def unused_content(fields: Mapping[str, Any], texts: list[str]) -> list[str]:
    """Those fields that are no metadata, and say something that `texts` do not."""
    found, whole = [], {text.strip() for text in texts}
    for name, value in fields.items():
        last = _LAST_WORD.search(name[-40:])
        word = last[1].lower() if last else ""
        is_text = name.lower() in _NAME_OR_TEXT and _is_text(value)
        if name in MARKS or (_METADATA.fullmatch(word) and not is_text):
            continue
        is_content = bool(_CONTENT.fullmatch(word)) and not re.match(r"(num|n|has|is)_", name)
        parts = (part.strip() for part in _strings(value, numbers=is_content))
        wanted = (part for part in parts if part and (is_content or _PROSE.search(part)))
        if not all(part in whole or _repeats(part, texts) for part in wanted):
            found.append(name)
    return found


def _is_text(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    return len(value.split()) > _NAME_WORDS or bool(_SENTENCE_END.search(value.strip()[-80:]))


def _repeats(part: str, texts: list[str]) -> bool:
    """Data sets often copy one message into a field, or all of them under some headings."""
    if any(part in text for text in texts):
        return True
    paragraphs = (each.strip() for text in texts for each in text.split("\n\n"))
    return len(texts) > 1 and holds_in_order(part, paragraphs)


def holds_in_order(whole: str, texts: Iterable[str]) -> bool:
    done = 0
    for text in texts:
        if (found := whole.find(text, done)) < 0:
            return False
        done = found + len(text)
    return True


def _strings(value: Any, *, numbers: bool) -> Iterator[str]:
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict):
            waiting += [item for key, item in value.items() if key not in ("role", "from")]
        elif isinstance(value, list):
            waiting += value
        elif isinstance(value, str):
            yield value
        elif numbers and value is not None and not isinstance(value, bool):
            yield str(value)
