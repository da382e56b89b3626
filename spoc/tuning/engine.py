"""Tuning on one device: answers from the store where it can, and otherwise holds a contest."""

import contextlib
import getpass
import math
import re
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import filelock

from spoc.device import Device, stream_for
from spoc.errors import ArgumentTypeError, UnsupportedError
from spoc.tuning.config import TuningConfig
from spoc.tuning.contest import Contest
from spoc.tuning.crews import CallableCrew, Crew
from spoc.tuning.keys import describe_run, launch_digest
from spoc.tuning.problem import Problem
from spoc.tuning.records import Progress, Trial, TrialStatus, params_key
from spoc.tuning.result import TuningResult
from spoc.tuning.searching import Prior, Proposals, StrategyFactory, strategy_factory
from spoc.tuning.store import Run, Store, open_store

Report = Callable[[Progress], None]

_RUNS_IN_A_PRIOR = 4


@contextlib.contextmanager
def _device_to_ourselves(device: Device, report: Report) -> Iterator[None]:
    """One run at a time on a piece of hardware, over all of this user's threads and processes."""
    try:
        user = getpass.getuser()
    except (OSError, KeyError):
        user = "unknown"
    name = re.sub(r"[^\w.-]", "_", f"spoc-{user}-{device.info.hardware_id}.lock")
    lock = filelock.FileLock(Path(tempfile.gettempdir(), name))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        report(Progress(stage="waiting"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def chosen_finalist(run: Run, threshold: float) -> int:
    """The best, unless it gains too little over the default."""
    best = run.finalists[0]["score"]
    for position, finalist in enumerate(run.finalists):
        if finalist["params"] == run.default_params and finalist["score"] - best < threshold * abs(best):
            return position
    return 0


def runs_of(store: Store, device: Device) -> list[Run]:
    """Under any version of its driver."""
    return store.runs(backend=str(device.backend), platform=device.info.platform, device_name=device.name)


class Engine:
    def __init__(self, device: Device, config: TuningConfig) -> None:
        if not isinstance(config, TuningConfig):
            raise ArgumentTypeError(f"config must be a TuningConfig, not {config!r}.")
        self.device, self.config = device, config
        self._store = open_store(config.cache_dir)
        self._counting = threading.Lock()
        self._trials_run = self._cache_hits = 0
        self._tuning_secs = 0.0

    def _finished(self, problem: Problem, wanted: Run, *, any_driver: bool) -> Run | None:
        runs = self._store.runs(
            problem_key=wanted.problem_key, platform=wanted.platform, device_name=wanted.device_name
        )
        for run in sorted(runs, key=lambda run: run.device_key != wanted.device_key):
            is_current = run.finalists and all(
                finalist["params"] in problem.space and finalist["launch"] == launch_digest(problem, finalist["params"])
                for finalist in run.finalists
            )
            if is_current and (any_driver or run.device_key == wanted.device_key):
                return run
        return None

    def _stored_params(self, problem: Problem) -> dict[str, Any] | None:
        """For callers that will not tune. Another driver's winner on this hardware beats a default."""
        run = self._finished(problem, describe_run(self.device, problem), any_driver=True)
        return (
            None
            if run is None
            else dict(run.finalists[chosen_finalist(run, self.config.min_improvement_threshold)]["params"])
        )

    def _tune(
        self,
        problem: Problem,
        retune: bool = False,
        strategy: str | StrategyFactory = "model",
        report: Report | None = None,
        prior: Prior = (),
        stream: Any = None,
    ) -> TuningResult:
        if not isinstance(problem, Problem):
            raise ArgumentTypeError(f"Expected a spoc.Problem, not {type(problem).__name__}.")
        factory, report = strategy_factory(strategy), report or (lambda _: None)
        wanted = describe_run(self.device, problem)

        def from_store() -> TuningResult | None:
            if retune and self.config.enable_tuning:
                return None
            run = self._finished(problem, wanted, any_driver=not self.config.enable_tuning)
            trials = self._store.trials(run) if run else []
            if run is None or not trials:
                return None
            with self._counting:
                self._cache_hits += 1
            return self._result(problem, run, trials, from_cache=True)

        if result := from_store():
            return result
        self._refuse_during_capture(problem, stream)
        with _device_to_ourselves(self.device, report):
            # Whoever held the device may have tuned this very problem.
            return from_store() or self._hold_contest(problem, wanted, retune, factory, report, prior)

    def _refuse_during_capture(self, problem: Problem, stream: Any) -> None:
        if stream_for(self.device, stream)._is_capturing():
            raise UnsupportedError(
                f"{problem._target.name} is not tuned for these arguments, and cannot be while a graph is being "
                "captured. Call it once before the capture."
            )

    def _hold_contest(
        self, problem: Problem, run: Run, retune: bool, factory: StrategyFactory, report: Report, prior: Prior
    ) -> TuningResult:
        config, space, target, start = self.config, problem.space, problem._target, time.monotonic()
        is_search = config.enable_tuning
        earlier = self._earlier_trials(problem, run) if is_search else []
        most_trials = (config.max_trials or math.inf) - (0 if retune else len(earlier)) if is_search else 1
        if space._listed is not None:
            most_trials = min(most_trials, len(space._listed) - len(earlier))
        first = [problem.default, *problem._favourites]
        proposals = Proposals(space, factory(space, config.seed, [*self._prior(run), *prior]), first)
        # While a finished run is searched further, its answer stands.
        standing = self._finished(problem, run, any_driver=False) or run

        def keep(trial: Trial) -> None:
            if is_search:
                self._store.save(standing, [trial])
                with self._counting:
                    self._trials_run += 1

        report(Progress(stage="starting"))
        crew = (CallableCrew if target.is_callable else Crew)(
            self.device, config.cache_dir, target.workload, most_trials
        )
        try:
            contest = Contest(problem, config, crew, earlier, keep, report)
            contest.search(proposals, most_trials)
            run = attrs.evolve(run, finalists=contest.final(), updated=time.time())
        finally:
            crew.close()
            with self._counting:
                self._tuning_secs += time.monotonic() - start
        trials = list(contest.trials.values())
        if is_search:
            self._store.save(run, trials)
        return self._result(problem, run, trials, from_cache=False)

    def _earlier_trials(self, problem: Problem, run: Run) -> list[Trial]:
        stored = self._store.runs(problem_key=run.problem_key, device_key=run.device_key)
        trials = self._store.trials(run)
        is_stale = any(earlier.finalists for earlier in stored) and not self._finished(problem, run, any_driver=False)
        # Where nothing worked, the cause may lie outside the key: in the reference's values, say.
        if is_stale or not any(trial.status is TrialStatus.OK for trial in trials):
            self._store.delete(stored)
            return []
        return [trial for trial in trials if trial.params in problem.space]

    def _prior(self, run: Run) -> Prior:
        """The same code's results for other sizes and devices, each relative to its own best."""
        others = [
            other for other in self._store.runs(family_key=run.family_key) if other.finalists and other.key != run.key
        ]
        others.sort(key=lambda other: (other.arguments != run.arguments, other.device_key != run.device_key))
        ratios: dict[str, tuple[dict[str, Any], list[float]]] = {}
        for other in others[:_RUNS_IN_A_PRIOR]:
            timed = [(trial.params, trial.time_ms) for trial in self._store.trials(other) if trial.time_ms]
            best_ms = min((ms for _, ms in timed), default=1.0)
            for params, ms in timed:
                ratios.setdefault(params_key(params), (params, []))[1].append(ms / best_ms)
        return [(params, sum(values) / len(values)) for params, values in ratios.values()]

    def _result(self, problem: Problem, run: Run, trials: list[Trial], *, from_cache: bool) -> TuningResult:
        by_key = {params_key(trial.params): trial for trial in trials}
        finalists = [by_key[params_key(finalist["params"])] for finalist in run.finalists]
        position = chosen_finalist(run, self.config.min_improvement_threshold)
        best = finalists[position]
        return TuningResult(
            best=best,
            default=by_key.get(params_key(run.default_params), best),
            ties=tuple(finalists[other] for other in run.finalists[position]["ties"]),
            trials=tuple(trials),
            from_cache=from_cache,
            verified=run.verified,
            load=lambda: problem._target.load(self.device, best.params, self.config.cache_dir),
        )
