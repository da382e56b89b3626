"""Judges the default strategy by replaying spaces that were measured whole.

python examples/benchmarks/search_replay.py FOLDER

Each CSV file (it may be gzipped) has a column for each parameter, `time_ms` (empty for a failure) and
`status`. The score is the file's best time over the best found, as a mean over the files and ten seeds.
"""

import csv
import gzip
import statistics
import sys
import time
from pathlib import Path

from common import report

from spoc.tuning import Space, search

BUDGETS = {50: 0.93, 100: 0.975}
scores, pick_ms = {(strategy, budget): [] for strategy in ("model", "random") for budget in BUDGETS}, []

for path in sorted(Path(sys.argv[1]).glob("*.csv*")):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        records = list(csv.DictReader(file))
    rows = [
        {name: int(text) for name, text in record.items() if name not in ("time_ms", "status")} for record in records
    ]
    times = {tuple(row.values()): float(r["time_ms"] or "inf") for row, r in zip(rows, records, strict=True)}
    space, best = Space.from_rows(rows), min(times.values())
    for seed in range(10):
        for strategy in ("model", "random"):
            seen, start = [], time.perf_counter()
            search(
                space, lambda p, s=seen, t=times: s.append(t[tuple(p.values())]) or s[-1], 100, seed, strategy=strategy
            )
            if strategy == "model":
                pick_ms.append((time.perf_counter() - start) * 1000 / len(seen))
            for budget in BUDGETS:
                scores[strategy, budget].append(best / min(seen[:budget]))

for budget, target in BUDGETS.items():
    random_score = f"random search: {statistics.mean(scores['random', budget]):.3f}"
    report(f"score at {budget} trials", statistics.mean(scores["model", budget]), at_least=target, detail=random_score)
report(
    "cost of a pick, in the slowest run (ms)", max(pick_ms), at_most=10, detail=f"mean {statistics.mean(pick_ms):.1f}"
)
