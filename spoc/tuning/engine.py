"""Tuning on one kind of device: answers from the store where it can, and otherwise holds a contest."""

import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import attrs

from spoc.device import Device
from spoc.discovery import get_device
from spoc.errors import ArgumentTypeError, UnsupportedError
from spoc.profiling.device_record import record_of
from spoc.tuning.config import TuningConfig
from spoc.tuning.executors.pool import OwnDevice, Venue
from spoc.tuning.messages import Workload
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Progress, Trial, TrialStatus, params_key
from spoc.tuning.result import TuningResult
from spoc.tuning.run import TuningRun
from spoc.tuning.storage.database import StoredRun, open_store
from spoc.tuning.storage.keys import describe_run, launch_digest, reference_digest
from spoc.tuning.storage.winners import chosen_finalist, winning_params
from spoc.tuning.strategies.base import Prior, Proposals, Strategy, StrategyFactory, strategy_factory

Report = Callable[[Progress], None]

_RUNS_IN_A_PRIOR = 4


def refuse_during_capture(venue: Venue, problem: Problem, stream: Any) -> None:
    if venue.is_capturing(stream):
        raise UnsupportedError(
            f"{problem._tunable.name} is not tuned for these arguments, and cannot be while a graph is being "
            "captured. Call it once before the capture."
        )


class Engine:
    def __init__(self, device: Device | None, config: TuningConfig) -> None:
        if not isinstance(config, TuningConfig):
            raise ArgumentTypeError(f"config must be a TuningConfig, not {config!r}.")
        self.config = config
        if device is not None:
            self.device = device
        self._store = open_store(config.cache_dir)
        self._counting = threading.Lock()
        self._trials_run = self._cache_hits = 0
        self._tuning_secs = 0.0

    @functools.cached_property
    def device(self) -> Device:
        """Found only when needed if none was given: the caller of a cluster may have no device."""
        return get_device()

    @property
    def _own_device(self) -> OwnDevice:
        return OwnDevice(self.device, self.config)

    def _finished(self, problem: Problem, wanted: StoredRun, *, any_driver: bool) -> StoredRun | None:
        runs = self._store.runs(
            problem_key=wanted.problem_key, platform=wanted.platform, device_name=wanted.device_name
        )
        for run in sorted(runs, key=lambda run: run.device_key != wanted.device_key):
            is_current = run.finalists and all(
                finalist.params in problem.space and finalist.launch == launch_digest(problem, finalist.params)
                for finalist in run.finalists
            )
            if is_current and (any_driver or run.device_key == wanted.device_key):
                return run
        return None

    def _stored_params(self, problem: Problem) -> dict[str, Any] | None:
        """For callers that will not tune. Another driver's winner on this hardware beats a default."""
        run = self._finished(problem, describe_run(self.device, problem), any_driver=True)
        return None if run is None else winning_params(run, self.config.min_improvement_threshold)

    def _tune(
        self,
        problem: Problem,
        retune: bool = False,
        strategy: str | StrategyFactory = "model",
        report: Report | None = None,
        prior: Prior = (),
        stream: Any = None,
        recheck: bool = False,
        venue: Venue | None = None,
        workload: Callable[[], Workload] | None = None,
    ) -> TuningResult:
        """With `recheck`, a stored answer must pass again if it was checked against other values."""
        if not isinstance(problem, Problem):
            raise ArgumentTypeError(f"Expected a spoc.Problem, not {type(problem).__name__}.")
        factory, report, tunable = strategy_factory(strategy), report or (lambda _: None), problem._tunable
        venue, workload = venue or self._own_device, workload or functools.cache(tunable.workload)
        wanted, stored_winner_failed = describe_run(venue.device, problem), False
        if recheck and tunable.is_verified and not tunable.operation and not venue.is_capturing(None):
            wanted = attrs.evolve(wanted, reference=reference_digest(workload()))
            stored_winner_failed = not self._stored_answer_holds(venue, problem, wanted, workload())

        def from_store() -> TuningResult | None:
            if stored_winner_failed or (retune and self.config.enable_tuning):
                return None
            run = self._finished(problem, wanted, any_driver=not self.config.enable_tuning)
            trials = self._store.trials(run) if run else []
            if run is None or not trials:
                return None
            with self._counting:
                self._cache_hits += 1
            return self._result(venue.device, problem, run, trials, from_cache=True)

        if result := from_store():
            return result
        refuse_during_capture(venue, problem, stream)
        if not tunable.operation:
            workload()  # before the lock, since the user's reference may itself tune something
        with venue.occupy(report):
            # Whoever held the device may have tuned this very problem.
            if result := from_store():
                return result
            strategy_now = factory(problem.space, self.config.seed, [*self._prior(wanted), *prior])
            return self._run(venue, problem, workload, wanted, strategy_now, report, retune, stored_winner_failed)

    def _stored_answer_holds(self, venue: Venue, problem: Problem, wanted: StoredRun, workload: Workload) -> bool:
        """Arrays' values are no part of the key, so the reference may have been corrected since."""
        finished = self._finished(problem, wanted, any_driver=not self.config.enable_tuning)
        run = finished or next(
            iter(self._store.runs(problem_key=wanted.problem_key, device_key=wanted.device_key)), None
        )
        if run is None or run.reference == wanted.reference:
            return True
        if finished:
            answer = [winning_params(finished, self.config.min_improvement_threshold)]
        else:
            answer = [trial.params for trial in self._store.trials(run) if trial.status is TrialStatus.OK][:1]
        return not answer or venue.passes(problem, workload, answer)

    def _run(
        self,
        venue: Venue,
        problem: Problem,
        workload: Callable[[], Workload],
        run: StoredRun,
        strategy: Strategy,
        report: Report,
        retune: bool,
        stored_winner_failed: bool,
    ) -> TuningResult:
        config, space, start = self.config, problem.space, time.monotonic()
        is_search = config.enable_tuning
        earlier = self._earlier_trials(problem, run) if is_search and not stored_winner_failed else []
        if retune:  # these may have been the machine's fault, or the time limit's
            earlier = [trial for trial in earlier if trial.status not in (TrialStatus.TIMEOUT, TrialStatus.CRASHED)]
        most_trials = (config.max_trials or math.inf) - (0 if retune else len(earlier)) if is_search else 1
        if space._listed is not None:
            most_trials = min(most_trials, len(space._listed) - len(earlier))
        proposals = Proposals(space, strategy, [problem.default, *problem._first_candidates])
        # While a finished run is searched further, its answer stands.
        previous_run = (not stored_winner_failed and self._finished(problem, run, any_driver=False)) or run

        def keep(trial: Trial) -> None:
            nonlocal stored_winner_failed
            if not is_search:
                return
            with self._counting:
                self._trials_run += 1
            if not stored_winner_failed:
                self._store.save(previous_run, [trial])
            elif trial.status is TrialStatus.OK:  # until one passes, it may be the new reference that is wrong
                self._store.save_all([(run, list(contest.trials.values()))], replace=True)
                stored_winner_failed = False

        report(Progress(stage="starting"))
        try:
            with venue.executors(problem, workload, most_trials) as executors:
                contest = TuningRun(problem, config, venue.device, executors, earlier, keep, report)
                contest.search(proposals, most_trials)
                run = attrs.evolve(run, finalists=contest.final(), updated=time.time())
        finally:
            with self._counting:
                self._tuning_secs += time.monotonic() - start
        trials = list(contest.trials.values())
        if is_search:
            self._store.save(run, trials)
        return self._result(venue.device, problem, run, trials, from_cache=False)

    def _earlier_trials(self, problem: Problem, run: StoredRun) -> list[Trial]:
        stored = self._store.runs(problem_key=run.problem_key, device_key=run.device_key)
        trials = self._store.trials(run)
        is_stale = any(earlier.finalists for earlier in stored) and not self._finished(problem, run, any_driver=False)
        # Where nothing worked, the cause may lie outside the key: in the reference's values, say.
        if is_stale or not any(trial.status is TrialStatus.OK for trial in trials):
            self._store.delete(stored)
            return []
        return [trial for trial in trials if trial.params in problem.space]

    def _prior(self, run: StoredRun) -> Prior:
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

    def _result(
        self, device: Device, problem: Problem, run: StoredRun, trials: list[Trial], *, from_cache: bool
    ) -> TuningResult:
        by_key = {params_key(trial.params): trial for trial in trials}
        finalists = [by_key[params_key(finalist.params)] for finalist in run.finalists]
        position = chosen_finalist(run, self.config.min_improvement_threshold)
        best = finalists[position]
        return TuningResult(
            best=best,
            default=by_key.get(params_key(run.default_params), best),
            ties=tuple(finalists[other] for other in run.finalists[position].ties),
            trials=tuple(trials),
            from_cache=from_cache,
            verified=run.verified,
            load=problem._tunable.loader(device, best.params, self.config.cache_dir),
            name=problem._tunable.name,
            device=record_of(device.info),
        )
