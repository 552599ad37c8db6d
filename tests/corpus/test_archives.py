"""tar and zip archives."""

import gzip
import io
import lzma
import tarfile
import zipfile

import pytest

from megatron_lite import UserError
from megatron_lite.corpus.file_names import FOR_VALIDATION
from megatron_lite.evaluation.rows import read_rows
from tests.corpus.reading import saved, texts_of


def tar_of(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return content.getvalue()


MEMBERS = {
    "./books/b.txt": b"one",
    "books/._b.txt": b"\0\5 from a Mac",
    "README.md": b"about",
    "books/test.txt": b"held out",
    f"{'long' * 40}.jsonl.gz": gzip.compress(b'{"text": "two"}'),
    "inner.xz": lzma.compress(tar_of({"c.txt": "three".encode("utf-16")})),
}


def test_an_archive_is_read_as_its_folder_would_be(tmp_path, caplog):
    caplog.set_level("INFO")
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in MEMBERS.items():
            archive.writestr(name, data)
    tar = tar_of(MEMBERS)
    joined = saved(tmp_path, "joined.tar", tar + tar_of({"d.txt": b"four"}))
    assert texts_of(tmp_path) == ["one", "two", "three", "one", "two", "three", "four"]
    assert "README.md" in caplog.text and "books/test.txt" in caplog.text
    assert texts_of(saved(tmp_path, "a.txt.gz", gzip.compress(tar))) == texts_of(joined)[:3]
    assert len(texts_of(tmp_path)) == 3  # Beside other files, archives may be their origin.


TAR = tar_of({"a.txt": b"a" * 600, "b.txt": b"b"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TAR[:800], "unexpected end of data"),
        (TAR[:1536], "truncated or damaged"),
        (TAR[:1600], "truncated or damaged"),
        (TAR[:1536] + b"X" + TAR[1537:], "truncated or damaged"),
        (gzip.compress(TAR)[:-4], "truncated"),
        (gzip.compress(tar_of({"x" * 2_000_000: b""})), "header is over 1 MB"),
        (tar_of({"a.png": b"x"}), "no file to read; 1 file of no known data format: a.png"),
        (tar_of({"a.tar": tar_of({"b.tar": TAR})}), "within two others"),
    ],
    ids=range(8),
)
def test_an_archive_that_is_not_whole_is_refused(content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        texts_of(saved(tmp_path, "a.tar", content), on_bad_line="skip")


@pytest.mark.parametrize("name", ["data.zip", "data.tar.gz"])
def test_an_archives_training_files_are_never_scored_in_place_of_its_held_out_ones(tmp_path, name):
    def archive_of(*members):
        rows = {member: f'{{"text": "{member}"}}'.encode() for member in members}
        if name.endswith(".gz"):
            return saved(tmp_path, name, gzip.compress(tar_of(rows)))
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member, data in rows.items():
                archive.writestr(member, data)
        return tmp_path / name

    assert texts_of(archive_of("a.jsonl"), split=FOR_VALIDATION) == ["a.jsonl"]
    mixed = archive_of("train.jsonl", "valid.jsonl")
    assert texts_of(mixed) == ["train.jsonl"]
    for source in (mixed, tmp_path):
        with pytest.raises(UserError, match=r"divided into splits, as valid\.jsonl shows"):
            texts_of(source, split=FOR_VALIDATION)
        with pytest.raises(UserError, match="divided into splits"):
            list(read_rows(str(source)))
    renamed = mixed.rename(tmp_path / f"valid-{name}")
    assert texts_of(renamed, split=FOR_VALIDATION) == ["train.jsonl", "valid.jsonl"]
