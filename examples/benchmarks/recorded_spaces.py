"""Reads tuning spaces that were measured whole.

Each CSV file (it may be gzipped) has a column for each parameter, `time_ms` (empty for a failure) and `status`.
"""

import csv
import gzip
import sys
from pathlib import Path

from spoc.tuning import Space


def recorded_spaces(folder):
    """For each file, its space and the time of each combination of values: infinite for a failure."""
    paths = sorted(Path(folder).glob("*.csv*")) or sys.exit(f"{folder} holds no CSV files.")
    for path in paths:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            records = list(csv.DictReader(file))
        rows = [
            {name: int(text) for name, text in record.items() if name not in ("time_ms", "status")}
            for record in records
        ]
        times = {tuple(row.values()): float(r["time_ms"] or "inf") for row, r in zip(rows, records, strict=True)}
        yield Space.from_rows(rows), times
