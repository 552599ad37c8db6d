"""Plain text files: their encodings, and how they are cut into documents."""

import pytest

from megatron_lite import UserError
from megatron_lite.config.sections.data import ReadingConfig
from megatron_lite.corpus import records
from megatron_lite.corpus.records import RecordReader
from tests.corpus.reading import saved, texts_of
from tests.tokenizer.samples import write_jsonl


def test_a_text_file_is_one_document_until_it_is_large(tmp_path, monkeypatch):
    text = "".join(f"paragraph {number}\ngoes on\n\n\n" for number in range(100)) + "x\n" * 900
    path = saved(tmp_path, "a.txt", text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert texts_of(path) == [text]
    monkeypatch.setattr(records, "WHOLE_TEXT_LETTERS", 1000)
    monkeypatch.setattr(records, "TEXT_PIECE_LETTERS", 300)
    pieces = texts_of(path)
    assert "".join(pieces) == text and max(map(len, pieces)) <= 1001
    assert all(piece.startswith("paragraph") and piece.endswith("\n\n\n") for piece in pieces[:7])
    second = list(RecordReader(ReadingConfig()).read([str(path)]))[1]
    assert second.line == pieces[0].count("\n") + 1


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n</s>\nb\n</s>\n", ["a\n", "b\n"]),
        ("a</s>\r\n b </s> \r\nc", ["a", " b ", "c"]),
        ("</s>a\nb\n</s></s> c</s></s>", ["a\nb\n", " c"]),
        ("a </s> b\n</s>\n\n</s>\nc\n", ["a </s> b\n", "c\n"]),
    ],
)
def test_a_separator_counts_at_the_start_or_end_of_a_line(text, expected, tmp_path):
    assert texts_of(saved(tmp_path, "a.txt", text.encode()), document_separator="</s>") == expected
    assert texts_of(write_jsonl(tmp_path / "a.jsonl", [text]), document_separator="</s>") == [text]


def test_only_the_large_documents_of_a_text_file_are_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "WHOLE_TEXT_LETTERS", 100)
    monkeypatch.setattr(records, "TEXT_PIECE_LETTERS", 30)
    small, large = "paragraph\n\n" * 8, "paragraph\n\n" * 20
    path = saved(tmp_path, "a.txt", "==\n".join([small, large, small]).encode())
    first, *pieces, last = texts_of(path, document_separator="==")
    assert first == last == small and "".join(pieces) == large and max(map(len, pieces)) < 50


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-32", "utf-32-be"])
def test_text_in_any_unicode_encoding(encoding, tmp_path):
    text = "caf\u00e9 \u201cquoted\u201d\n\U0001f642 a\u2028b\n"
    assert texts_of(saved(tmp_path, "a.txt", text.replace("\n", "\r").encode(encoding))) == [text]


@pytest.mark.parametrize(
    "text", ["\u201cA quote,\u201d he said.\n", "\u3000\u4f60\u597d\u554a\u5417\n"]
)
def test_utf16_that_cannot_be_told_without_its_mark_is_refused(text, tmp_path):
    with pytest.raises(UserError, match="Save the file as UTF-8"):
        texts_of(saved(tmp_path, "a.txt", text.encode("utf-16-le")))
