import os
import shutil

import pytest

from megatron_lite import DatasetConfig, UserError
from megatron_lite.data.blend.list_file import quote, split_words
from tests.data.numbered import open_flags, places, write_numbered


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(tmp_path, text, encoding="utf-8"):
    (tmp_path / "mix.txt").write_bytes(text.encode(encoding))
    return DatasetConfig.from_file_list(tmp_path / "mix.txt")


def rows(dataset, folder):
    return [(s.weight, s.prefix.relative_to(folder).as_posix(), s.corpus) for s in dataset.sources]


def test_a_list_as_people_type_it(reference_data, tmp_path):
    shutil.copy(reference_data / "inputs/list-as-typed.txt", "mix.txt")
    names = ["a_text_document", "b_text_document", "my data/d_text_document"]
    for number, name in enumerate(names):
        write_numbered(tmp_path / name, number, [10] * 10)
    dataset = DatasetConfig.from_file_list("mix.txt")
    assert rows(dataset, tmp_path) == [
        (0.3, names[0], "web"),
        (0.3, names[1], "web"),
        (0.4, names[2], "3"),
    ]
    files = [file for file, _ in places(open_flags(data_file_list="mix.txt").train, range(100))]
    assert [files.count(number) for number in range(3)] == [30, 30, 40]


def test_the_dolma_lists(reference_data, caplog):
    dataset = DatasetConfig.from_file_list(reference_data / "lists/dolma-v1.7.txt")
    shares = dataset.corpus_shares
    assert (len(dataset.sources), len(shares)) == (2419, 14)
    percents = [round(100 * shares[name], 1) for name in ("cc", "starcoder", "falcon")]
    assert (percents, round(100 * shares["wiki"], 2)) == ([35.4, 19.0, 17.6], 0.54)

    older = reference_data / "lists/dolma-v1.7-two-column.txt"
    weights = [float(line.split()[0]) for line in older.read_text().splitlines()]
    dataset = DatasetConfig.from_file_list(older)
    total = sum(weights)
    assert [s.weight for s in dataset.sources] == pytest.approx([w / total for w in weights])
    assert dataset.corpus_shares["starcoder"] == pytest.approx(shares["starcoder"], rel=0.01)
    assert len(dataset.corpus_shares) < 20
    assert not caplog.records


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_spellings(tmp_path, encoding, end):
    lines = [
        "# it's a mix",
        "",
        "1e0\ta#1.bin\twéb # note",
        " 2 'b c.idx' \"x y\"",
        "1 o'd.v1 7",
        "0 z",
    ]
    assert rows(load(tmp_path, end.join(lines), encoding), tmp_path) == [
        (0.25, "a#1", "wéb"),
        (0.5, "b c", "x y"),
        (0.25, "o'd.v1", "7"),
    ]


@pytest.mark.parametrize("name", ["a", "a b", "#a", "it's here", 'a "b" c', "C:\\data\\a", '"a"'])
def test_quoting_round_trips(name):
    assert split_words(f"1 {quote(name)} web") == ["1", name, "web"]


def test_every_bad_line_is_reported_at_once(tmp_path):
    with pytest.raises(UserError) as error:
        load(tmp_path, "1 a\n-1 b\nnan c\n0,5 d\n1 my data/e web\nf\nweight file corpus\n")
    assert [f"line {n}:" in str(error.value) for n in range(1, 8)] == [False] + [True] * 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "lists no file"),
        ("Friends, Romans, countrymen\n" * 1000, "(?s)^21 problems.*--train-data"),
        ("0.5,a,web\n", "spaces or tabs"),
        ("1 a\n#DIV/0!\tb\n", "line 2: the weight must be a number"),
        ("0 a\n0.0 b\n", "every weight is 0"),
        ('{"text": "a b c d"}\n', "--train-data"),
        ("1 nothing-* web\n1 b\n", r"(?s)line 1: no .bin and .idx files match.*line 2.*missing"),
    ],
)
def test_lists_that_give_nothing(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_all_missing_files_are_reported_at_once(tmp_path):
    for number, name in enumerate(["a_text_document", "half"]):
        write_numbered(tmp_path / name, number, [9])
    (tmp_path / "half.bin").unlink()
    (tmp_path / "raw.jsonl").touch()
    dataset = load(tmp_path, "1 a_text_document\n1 a\n1 half\n1 raw.jsonl\n1 /no/such\n")
    with pytest.raises(UserError) as error:
        dataset.check_files()
    second, third, fourth, fifth = error.value.messages
    assert "line 2" in second and "Did you mean a_text_document?" in second
    assert "line 3" in third and "half.bin is missing" in third
    assert "line 4" in fourth and "--train-data" in fourth
    assert "line 5" in fifth and "/no/such" in fifth


def test_paths_are_relative_to_the_list_or_the_working_folder(tmp_path, caplog):
    for number, name in enumerate(["lists/a", "b", "lists/c", "c"]):
        write_numbered(tmp_path / name, number, [9])
    dataset = load(tmp_path / "lists", "1 a\n1 b\n1 c\n")
    assert [name for _, name, _ in rows(dataset, tmp_path)] == ["lists/a", "b", "lists/c"]
    assert ["line 3" in message for message in caplog.messages] == [True]


@pytest.mark.parametrize("pattern", ["web/*", "web/*.bin", "web/w-?.idx", "web/**", "**/w-[0-9]"])
def test_a_glob_shares_its_weight_by_tokens(tmp_path, pattern):
    for number, size in enumerate([10, 30, 0]):
        write_numbered(tmp_path / f"web/w-{number}", number, [size])
    write_numbered(tmp_path / "code[1]", 5, [1000])
    assert rows(load(tmp_path, f"4 {pattern} web\n1 code[1] code\n"), tmp_path) == [
        (0.2, "web/w-0", "web"),
        (0.6, "web/w-1", "web"),
        (0.2, "code[1]", "code"),
    ]


@pytest.mark.parametrize("line", ["1 w{}-* web", "1 gone{}-* web", "gone{}"])
def test_a_folder_is_not_listed_again_for_every_line(tmp_path, monkeypatch, line):
    for number in range(100):
        write_numbered(tmp_path / f"w{number}-0", number, [9])
    scans, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: scans.append(path) or scandir(path))
    text = "\n".join(map(line.format, range(100)))
    if "gone" in line:
        with pytest.raises(UserError, match=r"(?s)^100 problems.*and 80 more$"):
            load(tmp_path, text)
    else:
        assert [at.prefix.name for at in load(tmp_path, text).sources] == [
            f"w{number}-0" for number in range(100)
        ]
    assert len(scans) < 30


def test_a_list_past_the_limit_is_refused(tmp_path):
    with pytest.raises(UserError, match="more than 1,000,000 lines"):
        load(tmp_path, "1 a\n" * 1_000_001)


def test_a_glob_does_not_pass_over_half_a_pair(tmp_path):
    for number in range(2):
        write_numbered(tmp_path / f"w{number}", number, [9])
    (tmp_path / "w1.idx").unlink()
    with pytest.raises(UserError, match=r"w1\.idx is missing"):
        load(tmp_path, "1 w* web")


def test_a_file_listed_twice_is_read_once(tmp_path, caplog):
    dataset = load(tmp_path, "1 a web\n2 b code\n1 ./a.bin web\n")
    assert rows(dataset, tmp_path) == [(0.5, "a", "web"), (0.5, "b", "code")]
    assert "line 3" in caplog.text and "listed twice" in caplog.text


@pytest.mark.parametrize(
    ("first", "second", "is_near"),
    [
        ("megawika", "megawiki", True),
        ("Wiki", "wiki", True),
        ("open_web", "open-web", True),
        ("cc-2019", "cc-2020", False),
        ("cc", "c4", False),
        ("wiki", "megawika", False),
    ],
)
def test_near_corpus_names(tmp_path, caplog, first, second, is_near):
    load(tmp_path, f"1 a {first}\n1 b {second}\n")
    assert ("nearly match" in caplog.text) == is_near


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["a_text_document.bin"], [(1, "a_text_document", "a")]),
        (["2019"], [(1, "2019", "2019")]),
        (["1", "a", "3", "b"], [(0.25, "a", "a"), (0.75, "b", "b")]),
        (["1 a 3 b"], [(0.25, "a", "a"), (0.75, "b", "b")]),
        (["1", "a", "x", "3", "b", "y"], [(0.25, "a", "x"), (0.75, "b", "y")]),
        (["1", "a", "7", "3", "b", "8"], [(0.25, "a", "7"), (0.75, "b", "8")]),
        (["1", "a", "1", "b", "2", "c"], [(0.25, "a", "a"), (0.25, "b", "b"), (0.5, "c", "c")]),
        (["1", "en/a", "1", "de/a"], [(0.5, "en/a", "en/a"), (0.5, "de/a", "de/a")]),
        (["small", "large"], [(0.1, "small", "small"), (0.9, "large", "large")]),
    ],
)
def test_data_path_forms(tmp_path, words, expected):
    write_numbered(tmp_path / "small", 0, [1])
    write_numbered(tmp_path / "large", 1, [9])
    assert rows(DatasetConfig.from_data_path(words), tmp_path) == expected


@pytest.mark.parametrize("words", ["1 a 2 b 3", "a 1", "1 a b 2 c", "-1 a", "1 2"])
def test_bad_data_paths(words):
    with pytest.raises(UserError, match="--data-path"):
        DatasetConfig.from_data_path(words.split())


@pytest.mark.parametrize(("name", "web"), [("pretrain", 0.6), ("anneal", 0.3), ("by-file", 0.7)])
def test_the_example_lists(pytestconfig, name, web):
    corpora = ["web", "web", "code", "papers", "books", "maths", "wiki", "textbooks"]
    for number, corpus in enumerate(corpora):
        write_numbered(f"data/{corpus}/{corpus}-000{int(number == 1)}_text_document", number, [9])
    dataset = DatasetConfig.from_file_list(pytestconfig.rootpath / f"data_lists/{name}.txt")
    dataset.check_files()
    assert dataset.corpus_shares["web"] == web


def test_globs_that_a_shell_expanded(tmp_path, caplog):
    write_numbered("a", 0, [10])
    write_numbered("b", 1, [30])
    dataset = DatasetConfig.from_data_path(["a.bin", "a.idx", "a.meta.json", "b.bin", "b.idx"])
    assert rows(dataset, tmp_path) == [(0.25, "a", "a"), (0.75, "b", "b")]
    assert not caplog.text
    with pytest.raises(UserError, match="stands where the corpus name goes"):
        DatasetConfig.from_data_path(["1", "a.bin", "b.bin"])


def test_a_glob_over_folders_is_named_after_the_one_they_share():
    write_numbered("all/web/a", 0, [10])
    write_numbered("all/code/b", 1, [30])
    assert DatasetConfig.from_data_path(["all/**"]).corpus_shares == {"all": 1}
