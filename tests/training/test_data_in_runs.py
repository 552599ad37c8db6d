"""The data's promises in real training jobs."""

import json

from megatron_lite import main
from megatron_lite.data.blend.stream import Blend
from megatron_lite.data.indexed.file import IndexedFile
from tests.support import job, records, series, train, write_corpus


def test_inspect_shows_what_each_step_read_across_a_mix_change(tmp_path, monkeypatch, capsys):
    a, b, c = (write_corpus(tmp_path / name, seed) for seed, name in enumerate("abc"))
    run, read, original = tmp_path / "run", {}, Blend.batch

    def recording(stream, samples):
        batch = original(stream, samples)
        if stream.held_out:  # Later launches replace what earlier ones only prefetched.
            read.update(zip(samples, batch.tokens.tolist(), strict=True))
        return batch

    monkeypatch.setattr(Blend, "batch", recording)
    common = {"load": run, "train_iters": 6, "rampup_batch_size": [2, 2, 9], "no_compile": True}
    train(job([1, a, 3, b], run, exit_interval=4, **common))
    train(job([2, b, 1, c], run, **common))
    assert list(records(run, "valid_loss")[-1]["valid_loss_by_corpus"]) == ["b", "c"]

    capsys.readouterr()
    ends = [record["consumed_samples"] for record in records(run)]
    for step, samples in enumerate(map(range, [0, *ends], ends), start=1):
        assert main(["inspect", str(run), "--step", str(step), "--json"]) == 0
        rows = map(json.loads, capsys.readouterr().out.splitlines())
        shown = [
            IndexedFile(r["file"]).tokens(r["offset"], r["offset"] + 16).tolist() for r in rows
        ]
        assert shown == [read[sample] for sample in samples]
    assert (
        len({tuple(read[sample]) for sample in range(ends[-1])})
        == ends[-1]
        == 2 + 2 + 4 + 6 + 8 + 8
    )


def test_a_run_goes_on_with_a_rewritten_file_only_when_told_and_stops_scoring_it(tmp_path, capsys):
    a, b = (write_corpus(tmp_path / name, seed) for seed, name in enumerate("ab"))
    run = tmp_path / "run"
    flags = job([1, a, 1, b], run, train_iters=2, no_compile=True)
    train([*flags, "--exit-interval", "1"])
    write_corpus(a, seed=7)
    assert main(["train", *flags]) == 2
    assert f"{a} has changed" in capsys.readouterr().err
    train([*flags, "--accept-changed-data"])
    assert list(records(run, "valid_loss")[-1]["valid_loss_by_corpus"]) == ["b"]
    assert "accept_changed_data: true" not in (run / "config.yaml").read_text()


def test_fim_changes_the_loss_and_a_resume_does_not(tmp_path):
    corpus = write_corpus(tmp_path / "a")
    short = {"train_iters": 2, "eval_iters": 1, "no_compile": True}
    marks = {f"fim_{role}_token": n for n, role in enumerate(("prefix", "middle", "suffix", "pad"))}
    train(job(corpus, tmp_path / "plain", **short))
    train(job(corpus, tmp_path / "fim", fim_data=True, **marks, **short))
    for stop in (1, None):
        train(
            job(corpus, tmp_path / "resumed", fim_data=True, exit_interval=stop, **marks, **short)
        )
    assert series(tmp_path / "resumed") == series(tmp_path / "fim") != series(tmp_path / "plain")
