"""The panels of --log-layer-stats: a curve for each layer, coloured by its depth."""

from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from megatron_lite.monitoring.plot_data import Run

MOST_POINTS = 500
_ENDS = {"embedding": "--", "head": ":"}


def curves_by_layer(run: Run, key: str) -> dict[str, str]:
    """The run's column for each layer or part that has this statistic."""
    return {name.partition("/")[2]: name for name in run.columns if name.startswith(f"{key}/")}


def draw_layers(axes: Any, run: Run, key: str, x_axis: str) -> None:
    columns = curves_by_layer(run, key)
    depth = max((int(part) for part in columns if part.isdecimal()), default=0)
    colours = ScalarMappable(Normalize(0, max(1, depth)), "viridis")
    for part, column in columns.items():
        x, y = run.series(column, x_axis)
        # The largest of each stretch, so that a spike shows however long the run.
        starts = np.unique(np.linspace(0, len(x) - 1, MOST_POINTS).astype(int))
        style: dict[str, Any] = {"color": "gray", "linestyle": _ENDS.get(part), "label": part}
        if part.isdecimal():
            style = {"color": colours.to_rgba(np.array(int(part)))}
        marker = "o" if len(x) == 1 else ""
        axes.plot(x[starts], np.maximum.reduceat(y, starts), linewidth=1, marker=marker, **style)
    axes.figure.colorbar(colours, ax=axes, label="layer", ticks=MaxNLocator(6, integer=True))
    if not all(map(str.isdecimal, columns)):
        axes.legend(frameon=False)
