"""Lets results show themselves in a notebook."""

from collections.abc import Callable
from typing import Any

render_html: Callable[[Any], str] = str
"""Replaced by `spoc/__init__.py`, since reports lie in a higher layer than the results that they draw."""


class Displayed:
    """A base for results: a notebook shows one as its report, and a terminal as its text."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return render_html(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self)}
