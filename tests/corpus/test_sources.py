"""Which files a list of inputs stands for."""

import pytest

from megatron_lite.corpus.sources import find_sources


@pytest.mark.parametrize("pattern", ["*/*.txt", "*", "a/*.txt"])
def test_a_glob_that_the_shell_expanded_leaves_held_out_files_out(pattern, tmp_path, caplog):
    caplog.set_level("INFO")
    for name in ("a/one.txt", "a/test.txt", "a/valid.txt", "dev/two.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    names = sorted(map(str, tmp_path.glob(pattern)))
    assert find_sources(names) == [tmp_path / "a/one.txt"]
    assert "Leaving out" in caplog.text
    assert find_sources([str(tmp_path / pattern)]) == [tmp_path / "a/one.txt"]
    held_out = [tmp_path / "a/test.txt", tmp_path / "a/valid.txt"]
    assert find_sources(list(map(str, held_out))) == held_out
