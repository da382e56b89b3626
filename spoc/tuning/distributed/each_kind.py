"""Tunes one problem on each kind of available device."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import attrs

from spoc.errors import SpocError
from spoc.protocol import DeviceKind
from spoc.tuning.description import DeviceDescription
from spoc.tuning.distributed.devices import DeviceSource
from spoc.tuning.distributed.dispatcher import Dispatcher
from spoc.tuning.distributed.group import DeviceGroup
from spoc.tuning.engine import Engine, TuneRequest
from spoc.tuning.problems.spec import ProblemSpec
from spoc.tuning.records import Progress
from spoc.tuning.result import TuningResult

RequestFor = Callable[[DeviceDescription], TuneRequest]
"""An operation's candidates depend on the device, so each kind gets a request of its own."""

_reporting = threading.RLock()


class Tuned(NamedTuple):
    """A result, with the kind of device and the problem that it is for."""

    device: DeviceDescription
    problem: ProblemSpec
    result: TuningResult


def tune_on_group(engine: Engine, request: TuneRequest, group: DeviceGroup) -> TuningResult:
    """Tunes on a group of devices of one kind, and counts the trials that each of them runs."""
    workers: Counter[str] = Counter()

    def report(progress: Progress) -> None:
        if progress.latest:
            workers[progress.worker] += 1
        with _reporting:  # groups run side by side, and the user's function need not expect that
            request.report(attrs.evolve(progress, device=group.label))

    result = engine.tune(attrs.evolve(request, report=report), group)
    return attrs.evolve(result, workers=dict(workers))


def tune_each_kind(engine: Engine, source: DeviceSource, request_for: RequestFor, preferred: str | None) -> list[Tuned]:
    """Returns a result for each kind of device, with the one whose key is `preferred` first and CPUs last.

    The first result also holds the others, in `by_device`.
    """
    problems: dict[str, ProblemSpec] = {}

    def tune(_: None, group: DeviceGroup) -> TuningResult:
        request = request_for(group.device)
        problems[group.label] = request.problem
        return tune_on_group(engine, request, group)

    dispatcher = Dispatcher(source, [None], tune)
    with contextlib.closing(dispatcher.results()) as ending:
        kinds = sorted(ending, key=lambda k: (k.device.key != preferred, k.device.info.kind == DeviceKind.CPU, k.label))
    results = {kind.label: kind.result for kind in kinds if isinstance(kind.result, TuningResult)}
    errors = {kind.label: kind.result for kind in kinds if isinstance(kind.result, SpocError)}
    if not results:
        raise next(iter(errors.values()))
    for label, error in errors.items():
        dispatcher.leave_out(label, str(error))
    first, *rest = (Tuned(k.device, problems[k.label], results[k.label]) for k in kinds if k.label in results)
    return [first._replace(result=attrs.evolve(first.result, by_device=results, left_out=dispatcher.left_out)), *rest]
