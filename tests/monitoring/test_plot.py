import json
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.figure import Figure

from megatron_lite import main
from megatron_lite.monitoring.plot import draw
from megatron_lite.monitoring.plot_data import read_runs


def write_run(folder, steps=6, spike=None):
    lines = []
    for step in range(1, steps + 1):
        loss = 99 if step == spike else 1 / step
        lines.append(
            {"iteration": step, "loss": loss, "lr": 0.1, "grad_norm": None if step == 2 else 1}
            | {"tokens_per_second": 50, "consumed_tokens": 100 * step, "seconds_per_step": 2}
            | {"loss_by_corpus": {"web": 2 / step, "code": 1}}
        )
        if step % 3 == 0:
            by_corpus = {"web": step, "$co_de^$": 2 * step}
            lines.append({"iteration": step, "valid_loss": 3, "valid_loss_by_corpus": by_corpus})
    folder.mkdir(parents=True)
    text = "".join(json.dumps(line) + "\n" for line in lines)
    (folder / "metrics.jsonl").write_text(text + '{"iteration": 7, "lo')
    return str(folder)


def curves(figure):
    return {
        axes.get_title("left"): [line.get_xydata() for line in axes.lines] for axes in figure.axes
    }


@pytest.mark.parametrize(("x_axis", "scale"), [("steps", 1), ("tokens", 100), ("time", 2)])
def test_each_panel_draws_each_runs_values(tmp_path, x_axis, scale):
    runs = read_runs([write_run(tmp_path / "a/run"), write_run(tmp_path / "b/run", 3)])
    found = curves(draw(runs, x_axis, smooth=None))
    assert [run.label for run in runs] == ["a/run", "b/run"]
    assert np.allclose(found["Training loss"][1], [[scale * n, 1 / n] for n in (1, 2, 3)])
    assert found["Validation loss: web"][0].tolist() == [[3 * scale, 3], [6 * scale, 6]]
    assert np.allclose(found["Training loss: web"][1], [[scale * n, 2 / n] for n in (1, 2, 3)])
    assert len(found["Gradient norm"][0]) == 5
    assert {"Validation loss", "Learning rate", "Tokens per second"} <= found.keys()


def test_the_training_loss_is_the_mean_since_the_last_line(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"iteration": 10, "loss": 3, "loss_avg": 2}\n')
    [run] = read_runs([str(tmp_path)])
    assert run.columns["loss"].tolist() == [[10, 2]]


def test_a_spike_between_logged_lines_is_drawn_at_its_own_step(tmp_path):
    row = {"iteration": 100, "loss": 2, "loss_max": 9, "loss_max_step": 37}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(row))
    found = curves(draw(read_runs([str(tmp_path)]), "steps", smooth=None))
    assert found["Largest loss between logged lines"][0].tolist() == [[37, 9]]


def test_a_long_run_is_thinned_and_smoothed_but_keeps_its_spike(tmp_path):
    runs = read_runs([write_run(tmp_path / "run", 9000, spike=4321)])
    extremes, average = curves(draw(runs, "steps", smooth=101))["Training loss"]
    assert extremes[:, 1].max() == 99 and len(extremes) <= 2000
    assert average[average[:, 0] > 100, 1].max() == pytest.approx(99 / 101, rel=1e-3)


def test_a_page_stands_alone_and_keeps_names_as_text(tmp_path):
    page = tmp_path / "out/runs.html"
    words = [write_run(tmp_path / "run"), "--labels", "<script>_$x^$", "--output", str(page)]
    assert main(["plot", *words]) == 0
    text = page.read_text()
    assert "<svg" in text and "&lt;script&gt;_$x^$" in text
    assert "<script" not in text and "src=" not in text and 'href="http' not in text


def test_odd_names_leave_valid_svg_and_a_log_axis_shows_no_latex(tmp_path):
    by_corpus = {"bell\x07": 1, "caf\udce9": 2}
    rows = [
        {"iteration": step, "loss": 1, "grad_norm": norm, "valid_loss_by_corpus": by_corpus}
        for step, norm in enumerate([0.3, 9.5], 1)
    ]
    metrics, picture = tmp_path / "odd\x1b.jsonl", tmp_path / "plot.svg"
    metrics.write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert main(["plot", str(metrics), "--output", str(picture)]) == 0
    ElementTree.parse(picture)
    text = picture.read_text()  # Each label is there as a comment.
    assert all(name in text for name in (r"bell\x07", r"caf\xe9", r"odd\x1b"))
    assert "mathdefault" not in text


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf", "html"])
def test_only_a_plot_of_ours_is_replaced(tmp_path, capsys, suffix):
    metrics, output = tmp_path / "metrics.jsonl", tmp_path / f"figure.{suffix}"
    metrics.write_text('{"iteration": 1, "loss": 2}\n')
    command = ["plot", str(metrics), "--output", str(output)]
    assert main(command) == main(command) == 0
    Figure(figsize=(1, 1)).savefig(output, format=suffix.replace("html", "svg"))
    theirs = output.read_bytes()
    assert main(command) == 2
    assert "is never replaced" in capsys.readouterr().err
    assert output.read_bytes() == theirs


def test_a_picture_is_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["plot", write_run(tmp_path / "run")]) == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing", "missing does not exist"),
        ("run --output a.jpg", "must end in"),
        ("run --labels a b", "one name for each"),
        ("run --x-axis samples", "no consumed_samples"),
        ("broken.jsonl", "passing over line 1"),
        ("empty.jsonl", "no loss yet"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "run")
    (tmp_path / "broken.jsonl").write_text('{"iter\n{"iteration": 1}\n')
    (tmp_path / "empty.jsonl").touch()
    assert main(["plot", *words.split()]) == 2
    assert message in capsys.readouterr().err
