"""One problem on a whole source."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import attrs

from spoc.device import Device
from spoc.errors import SpocError
from spoc.tuning.distributed.devices import DeviceSource
from spoc.tuning.distributed.dispatcher import Dispatcher
from spoc.tuning.distributed.group import DeviceGroup
from spoc.tuning.engine import Engine, Report
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Progress
from spoc.tuning.result import TuningResult
from spoc.tuning.storage.keys import device_key
from spoc.tuning.strategies.base import Prior

_reporting = threading.RLock()


class Tuned(NamedTuple):
    device: Device
    problem: Problem
    result: TuningResult


def tune_on_group(
    engine: Engine, problem: Problem, group: DeviceGroup, report: Report | None, **options: Any
) -> TuningResult:
    workers: Counter[str] = Counter()

    def tell(progress: Progress) -> None:
        if progress.latest:
            workers[progress.worker] += 1
        if report:
            with _reporting:  # groups run side by side, and the user's function need not expect that
                report(attrs.evolve(progress, device=group.label))

    result = engine._tune(problem, report=tell, recheck=True, venue=group, **options)
    return attrs.evolve(result, workers=dict(workers))


def tune_each_kind(
    engine: Engine,
    source: DeviceSource,
    problem: Problem | Callable[[Device], Problem],
    preferred: Device | None,
    report: Report | None,
    prior_for: Callable[[Problem], Prior] = lambda _: (),
    **options: Any,
) -> list[Tuned]:
    """One for each kind of device, those like `preferred` first. The first result also holds the others."""
    if isinstance(problem, Problem):
        # Once for all kinds, and on the caller's thread, whose stream wrote the buffers.
        options["workload"] = functools.cache(problem._tunable.workload)
        options["workload"]()

    problems: dict[str, Problem] = {}

    def tune(_: None, group: DeviceGroup) -> TuningResult:
        its_problem = problems[group.label] = problem if isinstance(problem, Problem) else problem(group.device)
        return tune_on_group(engine, its_problem, group, report, prior=prior_for(its_problem), **options)

    dispatcher = Dispatcher(source, engine.config, [None], tune)
    with contextlib.closing(dispatcher.outcomes()) as ending:
        outcomes = sorted(ending, key=lambda outcome: outcome.label)
    own_kind = preferred and device_key(preferred)
    outcomes.sort(key=lambda outcome: (device_key(outcome.device) != own_kind, outcome.device.info.kind == "cpu"))
    results = {outcome.label: outcome.result for outcome in outcomes if isinstance(outcome.result, TuningResult)}
    errors = {outcome.label: outcome.result for outcome in outcomes if isinstance(outcome.result, SpocError)}
    if not results:
        raise next(iter(errors.values()))
    for label, error in errors.items():
        dispatcher.leave_out(label, str(error))
    devices = {outcome.label: outcome.device for outcome in outcomes}
    first, *rest = (Tuned(devices[label], problems[label], result) for label, result in results.items())
    return [first._replace(result=attrs.evolve(first.result, by_device=results, left_out=dispatcher.left_out)), *rest]
