"""Keeps every executor supplied with candidates. It proposes as each trial ends, and never waits for a round."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from attrs import Factory, define

from spoc.errors import SpocError
from spoc.tuning.messages import TrialFailed, TrialTiming
from spoc.tuning.records import TrialStatus, params_key
from spoc.tuning.scheduler import Lane, Lanes
from spoc.tuning.strategies.base import Proposals

# A proposal learns nothing from those still pending. So they are few, and fewer when trials are scarce.
_MIN_PENDING, _MAX_PENDING = 12, 96
_MIN_ROUNDS = 6
# A candidate that takes a whole machine down must not be handed to every other.
_MAX_LOSSES = 3

Candidate = dict[str, Any]


class Ended(NamedTuple):
    lane: Lane
    params: Candidate
    outcome: TrialTiming | TrialFailed


@define
class _Load:
    waiting: list[Candidate] = Factory(list)
    running: tuple[Candidate, Future[TrialTiming | TrialFailed]] | None = None
    is_timing: bool = False
    """From a batch's first trial to its last."""

    def __len__(self) -> int:
        return len(self.waiting) + (self.running is not None)


class Feed:
    def __init__(self, lanes: Lanes, proposals: Proposals, most_trials: float, max_trials: int | None) -> None:
        self._lanes, self._proposals, self._left = lanes, proposals, most_trials
        self._round = max_trials // _MIN_ROUNDS if max_trials else math.inf
        self._loads: defaultdict[Lane, _Load] = defaultdict(_Load)
        self._returned: deque[Candidate] = deque()
        self._losses: Counter[str] = Counter()
        self._is_first = True
        self._owed: set[str] = set()
        """These are tried even past the budget: the first, which is the default, and any that a lost executor ran."""

    def outcomes(self, is_spent: Callable[[], bool]) -> Iterator[Ended]:
        """Each outcome must have been observed before the next is asked for."""
        lanes = self._lanes
        while self._left > 0 or self._returned or any(self._loads.values()):
            lanes.refresh()
            for ended in self._collect():
                self._owed.discard(params_key(ended.params))
                yield ended
            if self._owed or not is_spent():
                self._start_trials()
                self._top_up()
            elif not any(load.running for load in self._loads.values()):
                break
            if self._returned or any(self._loads.values()) or self._left > 0:
                lanes.wait()
        for lane, load in self._loads.items():
            lanes.abandon(lane, load.waiting)

    def _collect(self) -> Iterator[Ended]:
        for lane, load in list(self._loads.items()):
            if load.running and load.running[1].done():
                params, future = load.running
                if error := future.exception():
                    self._lanes.dismiss(lane, error)
                else:
                    load.running, load.is_timing = None, bool(load.waiting)
                    yield Ended(lane, params, future.result())
            if lane not in self._lanes.present:
                yield from self._take_back(lane, self._loads.pop(lane))

    def _take_back(self, lane: Lane, load: _Load) -> Iterator[Ended]:
        self._returned.extendleft(reversed(load.waiting))
        if load.running is None:
            return
        params, future = load.running
        key = params_key(params)
        # A executor that answered with an error of its own was not taken down.
        self._losses[key] += not (future.done() and isinstance(future.exception(), SpocError))
        if self._losses[key] < _MAX_LOSSES:
            self._owed.add(key)
            self._returned.appendleft(params)
        else:
            message = f"{_MAX_LOSSES} cluster workers were lost, each while it ran this candidate."
            yield Ended(lane, params, TrialFailed(TrialStatus.CRASHED, message))

    def _start_trials(self) -> None:
        lanes = self._lanes
        for lane, load in self._loads.items():
            if load.running or not lane.is_ready:
                continue
            compiled = [params for params in load.waiting if lanes.prepare(lane, params).done()]
            if not compiled or (not lane.executor.compiles_while_timing and compiled != load.waiting):
                continue
            # Alone, trials end in the order proposed, so that a seed repeats a search however compiling goes.
            if (lanes.is_solo or lanes.lacks_reference) and compiled[0] is not load.waiting[0]:
                continue
            load.waiting.remove(compiled[0])
            load.running, load.is_timing = (compiled[0], lanes.start_trial(lane, compiled[0])), True

    def _top_up(self) -> None:
        lanes = self._lanes
        while (lane := self._emptiest_with_room()) and (params := self._next()) is not None:
            self._loads[lane].waiting.append(params)
            lanes.prepare(lane, params)
            if lanes.changed.is_set() and not lanes.is_solo and lane.executor.compiles_while_timing:
                return  # proposing takes time, and a device may be idle

    def _emptiest_with_room(self) -> Lane | None:
        lanes, loads = self._lanes, self._loads
        # A solo executor compiles while it gets ready. Others might keep candidates from executors that are.
        able = [lane for lane in lanes.present if lane.is_ready or lanes.is_solo]
        if lanes.lacks_reference:
            able = [lane for lane in able if loads[lane]] or able[:1]
        most = min(max(self._round, _MIN_PENDING), max(_MAX_PENDING, 2 * len(able)))
        # Every executor gets one whatever the limit, so a place is kept for each that has none yet.
        if not lanes.is_solo and sum(max(len(loads[lane]), 1) for lane in lanes.present) >= most:
            able = [lane for lane in able if not loads[lane]]
        with_room = [
            lane
            for lane in able
            if len(loads[lane]) < lane.executor.lookahead
            and (lane.executor.compiles_while_timing or not loads[lane].is_timing)
        ]
        return min(with_room, key=lambda lane: len(loads[lane]), default=None)

    def _next(self) -> Candidate | None:
        if self._returned:
            return self._returned.popleft()
        params = self._proposals.next() if self._left > 0 else None
        self._left = 0 if params is None else self._left - 1
        if params is not None and self._is_first:
            self._is_first = False
            self._owed.add(params_key(params))
        return params
