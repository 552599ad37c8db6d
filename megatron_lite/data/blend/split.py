"""--split: which stretch of a file is for training, for validation and for test."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from megatron_lite.data.indexed.file import IndexedFile
from megatron_lite.runtime.errors import UserError


@dataclass(frozen=True)
class Split:
    train: Fraction = Fraction(1)
    valid: Fraction = Fraction(0)
    test: Fraction = Fraction(0)

    @classmethod
    def parse(cls, text: str) -> Self:
        bare = text.strip().strip("'\"")  # NVIDIA's example scripts pass the quotes along.
        try:
            numbers = [float(word) for word in re.split(r"\s*[,/]\s*|\s+", bare)]
        except ValueError:
            numbers = []
        if (
            not 1 <= len(numbers) <= 3
            or not all(0 <= n < math.inf for n in numbers)
            or not numbers[0]
        ):
            raise UserError(
                "--split takes the shares of training (above 0), validation and test, "
                f"such as 98,2,0, not {text!r}."
            )
        shares = [Fraction(repr(number)) for number in numbers]
        return cls(*(share / sum(shares) for share in shares))

    def cut(self, file: IndexedFile) -> tuple[range, range, range]:
        """Token offsets. Whole documents, as Megatron cuts, unless a part would then be empty."""
        valid_start, test_start = map(file.document_start, self._bounds(file.document_count))
        by_documents = _parts(valid_start, test_start, file.token_count)
        shares = (self.train, self.valid, self.test)
        if all(part for part, share in zip(by_documents, shares, strict=True) if share):
            return by_documents
        return _parts(*self._bounds(file.token_count), file.token_count)

    def _bounds(self, count: int) -> tuple[int, int]:
        test_start = count - round(self.test * count)
        return max(0, test_start - round(self.valid * count)), test_start


def _parts(valid_start: int, test_start: int, stop: int) -> tuple[range, range, range]:
    return range(valid_start), range(valid_start, test_start), range(test_start, stop)
