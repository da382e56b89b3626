"""`compare`: what became slower between two saved runs."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from attrs import frozen

from spoc import checks
from spoc.display import Displayed
from spoc.errors import ArgumentError
from spoc.profiling.batch import Kind
from spoc.profiling.device_record import DeviceRecord
from spoc.report.mann_whitney import can_tell, chance_of_lead
from spoc.report.results import Result, Results, gather
from spoc.text import format_ms, format_table, one_line

THRESHOLD = 0.05
RISK = 0.01
SLOWER, FASTER, SAME, UNSURE, TOO_FEW = "slower", "faster", "same", "within noise", "too few samples"
ADDED, REMOVED = "added", "removed"


@frozen(kw_only=True)
class Change:
    """How the time of one `name` on one `device` differs between two runs."""

    name: str
    device: str
    verdict: str
    """One of "slower", "faster", "same", "within noise", "too few samples", "added" and "removed"."""
    old_ms: float | None = None
    """The old median. None if the name was added."""
    new_ms: float | None = None
    """The new median. None if the name was removed."""
    p_value: float | None = None
    """The rank test's one-sided p-value, in the direction of the change."""


@frozen(kw_only=True)
class Changes(Displayed):
    """What `compare` returns: a verdict for each name. Printing it shows a table."""

    changes: tuple[Change, ...]
    """A change for each name and device, with the regressions first."""
    threshold: float
    """The slowdown that was allowed, as a fraction."""
    warnings: tuple[str, ...]
    """Reasons to doubt the comparison, such as that the devices differ."""

    @property
    def regressions(self) -> tuple[Change, ...]:
        """The changes whose verdict is "slower"."""
        return tuple(change for change in self.changes if change.verdict == SLOWER)

    def __str__(self) -> str:
        warnings = [one_line(f"Warning: {warning}") for warning in self.warnings]
        return "\n".join([*warnings, format_table(change_table(self), right=range(4)), "", summary(self)])


def change_table(changes: Changes) -> list[list[str]]:
    table = [["Old", "New", "Change", "p", "Verdict", "Device", "Name"]]
    for change in changes.changes:
        old = change.old_ms
        new = change.new_ms
        p = change.p_value
        times = ["" if ms is None else format_ms(ms) for ms in (old, new)]
        ratio = f"{new / old - 1:+.1%}" if old and new is not None else ""
        chance = "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"
        verdict = change.verdict.upper() if change.verdict == SLOWER else change.verdict
        table.append([*times, ratio, chance, verdict, change.device, change.name])
    return table


def summary(changes: Changes) -> str:
    compared = sum(change.verdict not in (ADDED, REMOVED) for change in changes.changes)
    count = len(changes.regressions)
    return f"{count or 'None'} of {compared} became significantly slower by more than {changes.threshold * 100:g}%."


class _Series(NamedTuple):
    """The samples of one name on one device, from any kind of results."""

    name: str
    device: DeviceRecord
    samples_ms: Sequence[float]


def _series(results: Results) -> list[_Series]:
    device = results.environment.device
    if results.profile:
        rows = [row for row in results.profile.rows if row.kind != Kind.SPAN]
        return [
            _Series(row.name + " (recorded)" * (row.kind == Kind.RECORDED), device(row.device), row.samples_ms)
            for row in rows
        ]
    if results.tuning:
        best = results.tuning.best
        ran_on = next(iter(results.environment.devices), device(""))
        return [_Series(results.title, ran_on, best.samples_ms or [best.time_ms or 0.0])]
    return [_Series(name, device(measured.device), measured.samples_ms) for name, measured in results.measurements]


# Ids can change places between machines, so the kind of device comes first.
_MATCHES: tuple[Callable[[_Series], Hashable], ...] = (
    lambda series: (series.name, series.device.model, series.device.id),
    lambda series: (series.name, series.device.model),
    lambda series: (series.name, series.device.id),
    lambda series: series.name,
)


def _pairs(old: list[_Series], new: list[_Series]) -> dict[int, int]:
    """For positions in `new`, those in `old`."""
    pairs: dict[int, int] = {}
    for key in _MATCHES:
        taken = set(pairs.values())
        free_old = [(key(series), at) for at, series in enumerate(old) if at not in taken]
        free_new = [(key(series), at) for at, series in enumerate(new) if at not in pairs]
        counts = Counter(k for k, _ in free_old + free_new)
        places = dict(free_old)
        pairs |= {at: places[k] for k, at in free_new if k in places and counts[k] == 2}
    return pairs


def _change(old: _Series, new: _Series, threshold: float) -> Change:
    old_ms, new_ms = statistics.median(old.samples_ms), statistics.median(new.samples_ms)
    slow, quick = (new, old) if new_ms >= old_ms else (old, new)
    p_value = chance_of_lead(slow.samples_ms, quick.samples_ms)
    if max(old_ms, new_ms) <= min(old_ms, new_ms) * (1 + threshold):
        verdict = SAME
    elif p_value <= RISK:
        verdict = SLOWER if slow is new else FASTER
    else:
        verdict = UNSURE if can_tell(len(old.samples_ms), len(new.samples_ms), RISK) else TOO_FEW
    return Change(name=new.name, device=new.device.id, verdict=verdict, old_ms=old_ms, new_ms=new_ms, p_value=p_value)


def _difference(old: DeviceRecord, new: DeviceRecord) -> str | None:
    if old.model != new.model:
        before, after = (f"{device} with {device.compute_units} compute units" for device in (old, new))
        return f"the devices differ, so the times may not compare. Old: {before}. New: {after}."
    if old.driver != new.driver:
        return f"the drivers of {new} differ. Old: {old.driver}. New: {new.driver}."
    return None


def compare(old: Result, new: Result, *, threshold: float = THRESHOLD) -> Changes:
    """Finds what became slower or faster between two results of the same kind, matching their entries by name.

    An entry is "slower" if its median rose by more than `threshold` (0.05 is 5%), and a rank test confirms the rise
    with 99% confidence.
    """
    threshold = checks.real_number("threshold", threshold)
    old, new = gather(old), gather(new)
    if old.kind != new.kind:
        raise ArgumentError(
            f"The old results are of the kind {old.kind!r}, and the new of {new.kind!r}. Compare like with like."
        )
    before, after = _series(old), _series(new)
    pairs = _pairs(before, after)
    changes = [
        _change(before[pairs[at]], series, threshold)
        if at in pairs
        else Change(
            name=series.name, device=series.device.id, verdict=ADDED, new_ms=statistics.median(series.samples_ms)
        )
        for at, series in enumerate(after)
    ]
    changes += [
        Change(
            name=before[at].name,
            device=before[at].device.id,
            verdict=REMOVED,
            old_ms=statistics.median(before[at].samples_ms),
        )
        for at in sorted(set(range(len(before))) - set(pairs.values()))
    ]
    warnings = [_difference(before[was].device, after[now].device) for now, was in pairs.items()]
    if not pairs:
        warnings.append("the two have no name in common, so nothing was compared.")
    if few := sum(change.verdict == TOO_FEW for change in changes):
        warnings.append(f"{few} changed, but had too few samples to tell. Five or more on each side are enough.")
    changes.sort(key=lambda c: (c.verdict != SLOWER, -(c.new_ms or 0) / c.old_ms if c.old_ms else math.inf))
    return Changes(changes=tuple(changes), threshold=threshold, warnings=tuple(dict.fromkeys(filter(None, warnings))))
