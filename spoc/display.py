"""Lets results show themselves in a notebook."""

import importlib
from typing import Any


class Displayed:
    __slots__ = ()

    def _repr_html_(self) -> str:
        return str(importlib.import_module("spoc.report.page").notebook_html(self))  # reports lie in a higher layer

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self)}
