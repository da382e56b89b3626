"""What the figures share. None goes through pyplot, so they need no display and leave no state."""

from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spoc.text import one_line

WIDTH_INCHES = 11.0
INK = "#3d4652"


def label(text: object, longest: int = 44) -> str:
    """Tables hold the whole name. A dollar would start a formula."""
    line = one_line(text).removeprefix("void ")
    return (line if len(line) <= longest else line[: longest - 1] + "…").replace("$", r"\$")


def panels(count: int, across: int, height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    across = min(across, count)
    down = -(-count // across)
    figure = Figure((WIDTH_INCHES, height * down), layout="constrained")
    grid: list[Axes] = list(figure.subplots(down, across, squeeze=False, **shared).flat)
    for unused in grid[count:]:
        unused.remove()
    for axes in grid[:count]:
        axes.spines[["top", "right"]].set_visible(False)
        axes.spines[["left", "bottom"]].set_color("#c5cbd3")
        axes.tick_params(which="both", colors=INK, labelsize=8.5)
        for text in (axes.xaxis.label, axes.yaxis.label):
            text.set(color=INK, size=9)
    return figure, grid[:count]


def unit_for(ms: float) -> tuple[str, float]:
    """A unit that suits this time, and how many of it make a millisecond."""
    return ("µs", 1000.0) if ms < 1 else ("ms", 1.0) if ms < 2000 else ("s", 0.001)


def make_logarithmic(axes: Axes, which: str, decades: float) -> None:
    """With plain numbers on its ticks."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 2.2 else (1,)))
    axis.set_major_formatter(lambda value, _: f"{value:,.0f}" if 1 <= value < 1e7 else f"{value:g}")
    axis.set_minor_locator(ticker.NullLocator())
