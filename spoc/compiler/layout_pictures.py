"""Draws a layout, as text or with matplotlib."""

import io
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spoc.compiler.layout import NOBODY
from spoc.errors import UnavailableError

_CORNER = 16, 32
_WARP = 32


def _summary(name: str, owners: NDArray[np.int64]) -> str:
    return f"{name}: the thread that owns each element of a tile of {owners.shape[0]} × {owners.shape[1]}"


def as_text(name: str, owners: NDArray[np.int64], *, whole: bool) -> str:
    shown = owners if whole else owners[: _CORNER[0], : _CORNER[1]]
    width = len(str(owners.max()))
    part = "" if shown.shape == owners.shape else f" (its first {shown.shape[0]} × {shown.shape[1]})"
    rows = (" ".join(f"{'.' if thread == NOBODY else thread:>{width}}" for thread in row) for row in shown.tolist())
    return "\n".join([_summary(name, owners) + part, *rows, ""])


def as_picture(name: str, owners: NDArray[np.int64], format: str) -> bytes:
    try:
        from matplotlib import colormaps
        from matplotlib.figure import Figure
    except ImportError:
        raise UnavailableError(
            f"A layout in {format} needs matplotlib.", f"Run: {sys.executable} -m pip install matplotlib"
        ) from None
    hues = colormaps["tab10"](owners // _WARP % 10)[..., :3]
    paleness = (0.2 + 0.65 * (owners % _WARP) / _WARP)[..., None]
    colours = np.where((owners == NOBODY)[..., None], 1, hues + (1 - hues) * paleness)

    figure = Figure(figsize=(10, 9), layout="constrained")
    whole, corner = figure.subplots(2)
    figure.suptitle(_summary(name, owners), parse_math=False)
    _draw(whole, colours, "A colour for each warp, paler for its later lanes")
    _draw(corner, colours[: _CORNER[0], : _CORNER[1]], "The first corner, with the threads' numbers")
    for (row, column), thread in np.ndenumerate(owners[: _CORNER[0], : _CORNER[1]]):
        if thread != NOBODY:
            corner.text(column, row, str(thread), ha="center", va="center", fontsize=7)
    figure.savefig(file := io.BytesIO(), format=format, dpi=120)
    return file.getvalue()


def _draw(axes: Any, colours: NDArray[Any], title: str) -> None:
    axes.imshow(colours, aspect="auto", interpolation="none")
    axes.set(title=title, xlabel="Column", ylabel="Row")
    axes.locator_params(integer=True, min_n_ticks=1)
