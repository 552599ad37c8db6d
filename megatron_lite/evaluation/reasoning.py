"""A reasoning model's drafts, which are no part of its answer."""

import re

OPENING, CLOSING = "<think>", "</think>"
_REASONING = re.compile(rf"{OPENING}.*?(?:{CLOSING}|\Z)", re.DOTALL)


def without_reasoning(reply: str) -> str:
    """Reasoning that was cut off leaves no answer. Its opening tag may have been in the prompt."""
    return _REASONING.sub("\n", reply).rpartition(CLOSING)[2]
