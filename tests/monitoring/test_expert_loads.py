"""Experts' loads, from a step's counts to metrics.jsonl and the plot."""

from megatron_lite import main
from megatron_lite.config.options import build
from megatron_lite.config.train import TrainConfig
from megatron_lite.formats.source import Progress
from megatron_lite.monitoring.metrics import TrainingMetrics
from megatron_lite.monitoring.plot import draw
from megatron_lite.monitoring.plot_data import read_runs
from tests.monitoring.logged_runs import report, rows


def log_run(folder, steps, interval):
    config = build(TrainConfig, {"save": str(folder), "log_interval": interval})
    loads = {layer: [5, 1, 0, 2] if layer == 3 else [2, 2, 2, 2] for layer in range(1, 10)}
    with TrainingMetrics(config, Progress(), steps) as metrics:
        for step in range(interval, steps + 1, interval):
            metrics.step(report(step, expert_loads=loads))
    return rows(folder)


def test_every_line_has_each_layers_extremes_and_about_200_have_every_load(tmp_path):
    lines = log_run(tmp_path, 6000, 10)
    assert {(line["max_expert_load"], line["idle_experts"]) for line in lines} == {(2.5, 1)}
    assert [lines[0]["max_expert_load_by_layer"][layer] for layer in "23"] == [1, 2.5]
    assert [lines[0]["idle_experts_by_layer"][layer] for layer in "23"] == [0, 1]
    assert sum("expert_load_percent" in line for line in lines) == 200
    assert lines[-1]["expert_load_percent"]["3"] == [250, 50, 0, 100]


def test_the_plot_maps_each_experts_load_over_time(tmp_path, capsys):
    log_run(tmp_path, 3, 1)
    runs = read_runs([str(tmp_path)])

    def maps(*layers):
        titled = {axes.get_title("left"): axes for axes in draw(runs, "tokens", None, layers).axes}
        return [axes for title, axes in titled.items() if title.startswith("Expert loads")]

    assert len(maps()) == 6
    [axes] = maps(3)
    assert axes.collections[0].get_array().T.tolist() == [[2.5, 0.5, 0, 1]] * 3
    words = ["plot", str(tmp_path), "--output", str(tmp_path / "plot.png"), "--expert-layers"]
    assert main([*words, "3"]) == 0
    assert main([*words, "0"]) != 0
    assert "no run has logged experts in that layer" in capsys.readouterr().err
