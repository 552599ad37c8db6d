"""The lines that a tokenizer learns from."""

import random
import re
from collections.abc import Iterable

# SentencePiece drops longer lines without a word, and BPE is slow on long words. So lines are
# cut, at a space if there is one.
_LINE = r"[^\n]{1,1000}(?=[ \n]|\Z)|[^\n]{1,1000}"


def sample_lines(
    texts: Iterable[str], count: int, seed: int, *, keep_breaks: bool = False
) -> list[str]:
    """An even draw from all the text (reservoir sampling), in memory that follows `count`."""
    pattern = re.compile(rf"(?:{_LINE})(?:\s{{0,100}}\n)?" if keep_breaks else _LINE)
    chance = random.Random(seed)
    kept: list[str] = []
    lines = (line for text in texts for line in pattern.findall(text) if not line.isspace())
    for seen, line in enumerate(lines):
        if seen < count:
            kept.append(line)
        elif (place := chance.randrange(seen + 1)) < count:
            kept[place] = line
    return kept
