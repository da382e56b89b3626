"""The tables of defaults, which lie beside each operation's code."""

import functools
import math
import tomllib
from pathlib import Path
from typing import Any

from spoc.tuning.records import Params


@functools.cache
def table_beside(module_file: str) -> dict[str, Any]:
    return tomllib.loads(Path(module_file).with_name("defaults.toml").read_text(encoding="utf-8"))


def factor_for(table: dict[str, Any], params: Params, group: str = "factors") -> float:
    """How much longer these values take than the best ones. A value that is not listed costs nothing."""
    factors = table.get(group, {}).items()
    return float(math.prod(by_value.get(str(params.get(name)), 1.0) for name, by_value in factors))


def distance(table: dict[str, Any], **found: float) -> float:
    """A factor that grows as each figure strays from the table's best, by its cost for a doubling or halving."""
    best = table["best"]
    return float(math.prod(1 + best[name][1] * math.log2(value / best[name][0]) ** 2 for name, value in found.items()))
