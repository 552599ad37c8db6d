"""The metrics of one or several runs as a figure, and as a page that needs no other file."""

import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullFormatter

from megatron_lite.monitoring.lineage import differing_options
from megatron_lite.monitoring.plot_data import EXPERT_LOADS, Run
from megatron_lite.monitoring.plot_layers import curves_by_layer, draw_layers
from megatron_lite.monitoring.reports import LAYER_STATS

MOST_POINTS = 1000
MOST_MAPS = 6  # of a run's expert loads, unless the layers are named
MOST_OPTIONS = 12  # listed under a picture; a page lists them all
_COLUMNS = 3
_WIDE_RANGE = ("grad_norm", "update_ratio", "activation_rms")  # keys that may need a log scale
_MARKS: dict[str, Any] = {
    "launch": {"linestyle": ":", "linewidth": 0.8, "alpha": 0.6},
    "change of mix": {"linestyle": "-.", "linewidth": 1.2},
    "stage": {"linestyle": "--", "linewidth": 0.8},
}
_MARK = "Made by megatron-lite plot"  # in the metadata, by which a later plot may replace the file
_MARK_KEYS = {"png": "Software", "svg": "Creator", "pdf": "Creator"}
_MARK_REACH = 2**16  # It lies within this many bytes of the start, or in a PDF of the end.
_STYLE: Any = {
    "text.parse_math": False,  # A $ in a run's name is a dollar sign.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta name="generator" content="{mark}">
<title>{title}</title>
<style>
body {{ font: 15px system-ui, sans-serif; margin: 2rem auto; padding: 0 1rem; max-width: 80rem; }}
svg {{ width: 100%; height: auto; }}
table {{ border-collapse: collapse; margin-bottom: 2rem; font-variant-numeric: tabular-nums; }}
th, td {{ padding: .3rem 1rem; text-align: right; border-bottom: 1px solid #ddd; }}
tr > :first-child {{ text-align: left; }}
</style>
<table>{rows}</table>
{picture}
<table>{options}</table>
</html>
"""


@dataclass(frozen=True)
class Panel:
    key: str
    title: str
    is_noisy: bool = False  # drawn faintly, under a moving average
    from_zero: bool = False


def render(
    runs: list[Run], output: Path, x_axis: str, smooth: int | None, layers: Sequence[int] = ()
) -> bytes:
    """The content of `output`, in the format that its suffix names."""
    kind = output.suffix.lower().removeprefix(".")
    picture = io.BytesIO()
    with rc_context(_STYLE):
        figure = draw(runs, x_axis, smooth, layers)
        form = "svg" if kind == "html" else kind
        figure.savefig(picture, format=form, dpi=130, metadata={_MARK_KEYS[form]: _MARK})
    return (
        _page(runs, picture.getvalue().decode()).encode() if kind == "html" else picture.getvalue()
    )


def is_our_plot(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(_MARK_REACH)
        file.seek(max(0, path.stat().st_size - _MARK_REACH))
        return _MARK.encode() in start + file.read()


def draw(runs: list[Run], x_axis: str, smooth: int | None, layers: Sequence[int] = ()) -> Figure:
    """`layers` are those whose experts' loads to show."""
    panels = _panels(runs)
    maps = [(run, layer) for run in runs for layer in _mapped_layers(run, layers)]
    by_layer = [(run, key) for run in runs for key in LAYER_STATS if curves_by_layer(run, key)]
    rows = math.ceil((len(panels) + len(maps) + len(by_layer)) / _COLUMNS)
    options = _cut_short(option_lines(runs))
    height = 2.9 * rows + 0.4 + 0.16 * len(options)
    figure = Figure(figsize=(4.2 * _COLUMNS, height), layout="constrained")
    if options:
        figure.supxlabel("\n".join(options), x=0.01, ha="left", size=8, family="monospace")
    marks = [_marks(run, x_axis) for run in runs]
    lines = [
        Line2D([], [], color=f"C{index % 10}", linestyle=("-", "--", ":")[index // 10 % 3])
        for index in range(len(runs))
    ]
    first = None
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, _COLUMNS, place, sharex=first)
        first = first or axes
        for run, line, own_marks in zip(runs, lines, marks, strict=True):
            style = {"color": line.get_color(), "linestyle": line.get_linestyle()}
            _draw_series(axes, *run.series(panel.key, x_axis), panel, smooth, style)
            for name, x in own_marks.items():
                look: dict = {"color": line.get_color(), "label": name, **_MARKS[name]}
                axes.vlines(x, 0, 1, transform=axes.get_xaxis_transform(), **look)
            if place == 1 and run.stages:
                _name_stages(axes, run, x_axis, style["color"])
        _dress(axes, panel, x_axis)
    for place, (run, layer) in enumerate(maps, len(panels) + 1):
        axes = figure.add_subplot(rows, _COLUMNS, place, sharex=first)
        _draw_expert_loads(axes, run, layer, x_axis)
        title = f"Expert loads: layer {layer}" + f" of {run.label}" * (len(runs) > 1)
        _dress(axes, Panel(EXPERT_LOADS, title), x_axis)
    for place, (run, key) in enumerate(by_layer, len(panels) + len(maps) + 1):
        axes = figure.add_subplot(rows, _COLUMNS, place, sharex=first)
        draw_layers(axes, run, key, x_axis)
        title = f"{LAYER_STATS[key]} by layer" + f" of {run.label}" * (len(runs) > 1)
        _dress(axes, Panel(key, title), x_axis)
    labels = [run.label for run in runs]
    for name in dict.fromkeys(name for own_marks in marks for name in own_marks):
        lines.append(Line2D([], [], color="gray", **_MARKS[name]))
        labels.append(name)
    columns = min(len(lines), 4)
    figure.legend(lines, labels, loc="outside upper center", ncols=columns, frameon=False)
    return figure


def _marks(run: Run, x_axis: str) -> dict[str, np.ndarray]:
    """Where on the x axis the run was launched again, and where its mix changed."""
    steps = {
        "launch": [launch["step"] for launch in run.launches if launch["step"]],
        "change of mix": [launch["step"] for launch in run.launches if launch.get("new_mix")],
        "stage": [step for step in run.stages.values() if step],
    }
    return {name: run.places(np.array(each), x_axis) for name, each in steps.items() if each}


def _name_stages(axes: Any, run: Run, x_axis: str, color: object) -> None:
    look = {"rotation": 90, "ha": "left", "va": "top", "size": 8, "color": color}
    look["bbox"] = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    for name, x in zip(
        run.stages, run.places(np.array([*run.stages.values()]), x_axis), strict=True
    ):
        axes.annotate(name, (x, 1), (2, -2), axes.get_xaxis_transform(), "offset points", **look)


def option_lines(runs: list[Run]) -> list[str]:
    """The options in which the runs differ."""
    lines = []
    for name, values in differing_options([run.options for run in runs]).items():
        each = (f"{run.label}: {value}" for run, value in zip(runs, values, strict=True))
        lines.append(f"{name}  {' | '.join(each)}")
    return lines


def _cut_short(lines: list[str]) -> list[str]:
    cut = [line if len(line) <= 180 else line[:177] + "..." for line in lines[:MOST_OPTIONS]]
    return cut + [f"and {len(lines) - len(cut)} more options"] * (len(lines) > len(cut))


def _panels(runs: list[Run]) -> list[Panel]:
    keys = {key for run in runs for key in run.columns}
    tasks = sorted(key for key in keys if key.startswith("tasks/"))
    panels = [
        Panel("loss", "Training loss", is_noisy=True),
        Panel("valid_loss", "Validation loss"),
        Panel("valid_bits_per_byte", "Validation bits per byte"),
        *(Panel(key, key.removeprefix("tasks/").replace("/", ": ")) for key in tasks),
        Panel("lr", "Learning rate", from_zero=True),
        Panel("grad_norm", "Gradient norm", is_noisy=True),
        Panel("loss_max", "Largest loss between logged lines"),
        Panel("grad_norm_max", "Largest gradient norm between logged lines"),
        Panel("tokens_per_second", "Tokens per second", is_noisy=True, from_zero=True),
        Panel("peak_memory_gb", "Peak memory of a rank, GB", from_zero=True),
        Panel("max_expert_load", "Busiest expert's load over the mean", True, from_zero=True),
        Panel("idle_experts", "Idle experts in all layers", from_zero=True),
    ]
    for overall in panels[:2]:
        corpora = sorted(key for key in keys if key.startswith(f"{overall.key}_by_corpus/"))
        for key in corpora if len(corpora) > 1 else ():
            panels.append(Panel(key, f"{overall.title}: {key.partition('/')[2]}", overall.is_noisy))
    return [panel for panel in panels if panel.key in keys]


def _mapped_layers(run: Run, wanted: Sequence[int]) -> list[int]:
    known = sorted(run.expert_loads)
    if wanted or not known:
        return [layer for layer in known if layer in wanted]
    return sorted({known[round(place)] for place in np.linspace(0, len(known) - 1, MOST_MAPS)})


def _draw_expert_loads(axes: Any, run: Run, layer: int, x_axis: str) -> None:
    """A row for each expert: white at the mean load, blue below it and red above."""
    steps, loads = run.expert_loads[layer][:, 0], run.expert_loads[layer][:, 1:].T / 100
    start = max(0, 2 * steps[0] - steps[1]) if len(steps) > 1 else 0
    x, y = run.places(np.append(start, steps), x_axis), np.arange(len(loads) + 1) - 0.5
    norm = TwoSlopeNorm(1, 0, 3)
    colours = axes.pcolormesh(x, y, loads, cmap="RdBu_r", norm=norm, rasterized=True)
    axes.figure.colorbar(colours, extend="max", ticks=range(4), label="over the mean")
    axes.grid(False)
    axes.set_ylabel("expert")
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=True))


def _draw_series(
    axes: Any, x: np.ndarray, y: np.ndarray, panel: Panel, smooth: int | None, style: dict[str, Any]
) -> None:
    if not len(x):
        return
    starts = np.unique(np.linspace(0, len(x) - 1, MOST_POINTS).astype(int))
    window = (smooth or max(1, len(x) // 50)) if panel.is_noisy else 1
    if window > 1 or len(x) > MOST_POINTS:
        # The extremes of each stretch, so that a spike of one step shows however long the run.
        extremes = np.stack([np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)], 1)
        axes.plot(x[starts].repeat(2), extremes.ravel(), alpha=0.25, linewidth=0.7, **style)
    marker = "o" if len(x) <= 30 else ""
    averages = moving_average(y, window)[starts]
    axes.plot(x[starts], averages, linewidth=1.4, marker=marker, markersize=3, **style)


def moving_average(values: np.ndarray, window: int) -> np.ndarray:
    """Centred, and narrowing toward both ends, so that a falling curve is not shifted."""
    places = np.arange(len(values))
    reach = np.minimum(window // 2, np.minimum(places, places[::-1]))
    sums = np.concatenate([[0], np.cumsum(values)])
    return (sums[places + reach + 1] - sums[places - reach]) / (2 * reach + 1)


def _dress(axes: Any, panel: Panel, x_axis: str) -> None:
    axes.set_title(panel.title, loc="left")
    axes.set_xlabel("seconds of training" if x_axis == "time" else x_axis)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(FuncFormatter(_short))
    axes.yaxis.set_major_formatter(FuncFormatter(_short))
    if panel.from_zero:
        axes.set_ylim(0, 1.08 * axes.dataLim.y1 or 1)
    elif panel.key.startswith(_WIDE_RANGE) and 0 < 30 * axes.dataLim.y0 < axes.dataLim.y1:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(_short))
        axes.yaxis.set_minor_formatter(NullFormatter())  # The default writes LaTeX.


def _short(value: float, _: object = None) -> str:
    return EngFormatter(sep="")(value).replace("G", "B") if abs(value) >= 1e4 else f"{value:.6g}"


def _page(runs: list[Run], svg: str) -> str:
    columns = {
        "iteration": ("Steps", "{:,.0f}"),
        "consumed_tokens": ("Tokens", "{:,.0f}"),
        "loss": ("Last loss", "{:.4f}"),
        "valid_loss": ("Last validation loss", "{:.4f}"),
        "tokens_per_second": ("Tokens per second", "{:,.0f}"),
    }
    rows = ["<tr><th>Run" + "".join(f"<th>{title}" for title, _ in columns.values())]
    for run in runs:
        cells = [html.escape(run.label)]
        for key, (_, form) in columns.items():
            values = run.series(key, "steps")[1]
            typical = np.median if key == "tokens_per_second" else lambda values: values[-1]
            cells.append(form.format(typical(values)) if len(values) else "")
        rows.append("<tr><td>" + "<td>".join(cells))
    title = html.escape(", ".join(run.label for run in runs))
    picture = svg[svg.index("<svg") :]
    differences = differing_options([run.options for run in runs])
    table = [("Option", [run.label for run in runs]), *differences.items()] if differences else []
    options = "\n".join(
        f"<tr><th>{html.escape(name)}" + "".join(f"<td>{html.escape(cell)}" for cell in cells)
        for name, cells in table
    )
    return _PAGE.format(
        mark=_MARK, title=title, rows="\n".join(rows), picture=picture, options=options
    )
