"""A run's curves as a figure. Without pyplot, matplotlib looks for no display."""

from __future__ import annotations

import io
import math
import os
import warnings
from collections.abc import Mapping

import numpy as np

from benday.extras import extra
from benday.tools.plot.curves import Curve, Numbers

# The import fails if this names a back end that is not installed, as it may under a notebook.
os.environ.pop("MPLBACKEND", None)
with extra("plot", "--plot"):
    from matplotlib import style
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, StrMethodFormatter

_VALIDATION = "validation_"
_BLUE, _ORANGE, _RED, _GREY = "#0072b2", "#d55e00", "#b00020", "#555555"
_STYLE = {
    "font.size": 9,
    "axes.grid": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "benday",
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
_COLUMNS = 1000
"""About a panel's width in pixels, and so the most detail that a line can show."""
_MEANS = 50
_MOST_MARKERS = 50
_LARGEST = 1e100
"""The arithmetic of an axis overflows long before float64 does."""
_LINEAR_SPAN = 100
"""Positive values that differ by more than this factor get a logarithmic axis."""


def render(curves: Mapping[str, Curve], title: str, start: int, batches: int, format: str) -> bytes:
    """The run began after the step `start`, and has so many `batches` in an epoch."""
    # A user's matplotlibrc may ask for LaTeX, which would take names for commands.
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        file, figure = io.BytesIO(), _figure(curves, title, start, batches)
        figure.savefig(file, format=format, dpi=130, metadata=_UNDATED.get(format))
    return file.getvalue()


def _figure(curves: Mapping[str, Curve], title: str, start: int, batches: int) -> Figure:
    names = dict.fromkeys(name.removeprefix(_VALIDATION) for name in curves)
    order = ["loss", *(name for name in names if name not in ("loss", "rate")), "rate"]
    heights = [2.6, *[1.3] * (len(order) - 2), 1]
    figure = Figure((8, sum(heights) + 1.2), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = dict(zip(order, figure.subplots(len(order), sharex=True, height_ratios=heights)))
    for name, curve in curves.items():
        panel = panels[name.removeprefix(_VALIDATION)]
        if name == "loss":
            _draw_loss(panel, curve)
        elif name == "rate":
            _draw_line(panel, curve, color=_GREY)
        else:
            label, color = ("validation", _ORANGE) if name not in panels else ("training", _BLUE)
            _draw_figures(panel, curve, f"{label}, last {curve.values[-1]:.4g}", color)
    if best := _best(curves.get(f"{_VALIDATION}loss")):
        step, loss = best
        label = f"best: epoch {math.ceil((step - start) / batches)}, {loss:.4g}"
        panels["loss"].plot(step, loss, "*", color="black", markersize=10, label=label)
        for panel in panels.values():
            panel.axvline(step, color="black", linestyle=":", linewidth=0.8)
    for name, panel in panels.items():
        _finish(panel, name)
    _label_time(panels["loss"], panels["rate"], start, batches)
    figure.align_ylabels()
    return figure


def _draw_loss(panel: Axes, curve: Curve) -> None:
    steps = curve.steps
    if (window := len(steps) // _MEANS) < 2:
        _draw_line(panel, curve, "training", _BLUE)
        return
    _draw_line(panel, curve, "training", _BLUE, is_faint=True)
    firsts = np.arange(0, len(steps), window)
    counts = np.diff(firsts, append=len(steps))
    means = Curve(*(np.add.reduceat(x, firsts) / counts for x in (steps, _drawable(curve))))
    _draw_line(panel, means, f"mean of {window:,} steps", _BLUE)


def _draw_figures(panel: Axes, curve: Curve, label: str, color: str) -> None:
    """Those that are measured after each epoch."""
    _draw_line(panel, curve, label, color, is_marked=len(curve.steps) <= _MOST_MARKERS)
    if (lost := curve.steps[np.isnan(_drawable(curve))]).size:
        lost = lost[:: math.ceil(lost.size / _COLUMNS)]
        top = panel.get_xaxis_transform()
        label = "NaN or off the scale"
        panel.plot(lost, np.full_like(lost, 0.95), "x", color=_RED, transform=top, label=label)


def _draw_line(
    panel: Axes,
    curve: Curve,
    label: str = "",
    color: str = _BLUE,
    is_faint: bool = False,
    is_marked: bool = False,
) -> None:
    """A long one keeps each column's lowest and highest point, so that no spike is lost."""
    values = _drawable(curve)
    parts = np.array_split(np.arange(len(values)), min(len(values), _COLUMNS))
    lows, highs = np.nan_to_num(values, nan=np.inf), np.nan_to_num(values, nan=-np.inf)
    extremes = [x[i] for x in parts for i in (lows[x].argmin(), highs[x].argmax())]
    kept = np.unique([0, *extremes, len(values) - 1])
    panel.plot(
        curve.steps[kept],
        values[kept],
        label=label,
        color=color,
        alpha=0.3 if is_faint else 1,
        linewidth=0.7 if is_faint else 1.4,
        marker="o" if is_marked or len(values) == 1 else "",
        markersize=3.5,
    )


def _drawable(curve: Curve) -> Numbers:
    return np.where(abs(curve.values) < _LARGEST, curve.values, np.nan)


def _best(losses: Curve | None) -> tuple[float, float] | None:
    """Its step and its loss. As in early stopping, the first of equal ones counts."""
    if losses is None or len(losses.steps) < 2 or np.isnan(_drawable(losses)).all():
        return None
    index = np.nanargmin(_drawable(losses))
    return losses.steps[index], losses.values[index]


def _finish(panel: Axes, name: str) -> None:
    panel.set_ylabel("learning rate" if name == "rate" else name, parse_math=False)
    low, high = panel.dataLim.intervaly
    if name == "rate":
        panel.set_ylim(0, 1.1 * high if high > 0 else 1)
        return
    if 0 < _LINEAR_SPAN * low < high:
        panel.set_yscale("log")
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _label_time(top: Axes, bottom: Axes, start: int, batches: int) -> None:
    bottom.set(xlabel="step", xlim=(start, None))
    scales = (lambda step: (step - start) / batches, lambda epoch: start + epoch * batches)
    epochs = top.secondary_xaxis("top", functions=scales)
    epochs.set_xlabel("epoch")
    for axis in (bottom.xaxis, epochs.xaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        axis.set_major_formatter(StrMethodFormatter("{x:,.12g}"))
