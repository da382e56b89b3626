"""One tuning run: ask the strategy for a candidate, evaluate it, tell the strategy, and at the end hold the finals.

This is the tuning loop. docs/architecture.md follows one trial through it.
"""

import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import attrs

from spoc.bench.measurement import Measurement
from spoc.bench.sample_timer import ASLEEP_AFTER_SECS
from spoc.errors import SpocWarning, TuningError
from spoc.log import log
from spoc.text import first_line, format_ms
from spoc.tuning.config import FIRST_TIMEOUT_SECS, TuningConfig
from spoc.tuning.executors.pool import ExecutorPool
from spoc.tuning.finals import choose_finalists, finals_secs, min_rounds, rank_finalists, score_of
from spoc.tuning.messages import TrialFailed, TrialOptions
from spoc.tuning.problems.spec import ProblemSpec
from spoc.tuning.records import Params, Progress, Trial, TrialStatus, candidate_name, format_params, params_key
from spoc.tuning.scheduler import ExecutorState, FinishedTrial, Outcome, Scheduler
from spoc.tuning.storage.database import Finalist
from spoc.tuning.strategies.base import Proposals, Strategy

# Once a candidate works, the others may take this many times as long, but are given this long at least.
_TIMEOUT_FACTOR = 50
_MIN_TIMEOUT_SECS = 2.0
_MAX_MESSAGE_LENGTH = 4000
# Past the budget, the search goes on for this many trials if none has worked yet.
_MAX_TRIALS_WITHOUT_SUCCESS = 20


class TuningRun:
    """One search of one problem on one kind of device. Call `search`, and then `finals`.

    `earlier` are stored trials to build on. `save` is given each new trial as it ends.
    """

    def __init__(
        self,
        problem: ProblemSpec,
        config: TuningConfig,
        pool: ExecutorPool,
        strategy: Strategy,
        earlier: Sequence[Trial],
        max_new_trials: float,
        save: Callable[[Trial], None],
        report: Callable[[Progress], None],
    ) -> None:
        self.trials = {params_key(trial.params): trial for trial in earlier}
        self._problem = problem
        self._config = config
        self._save = save
        self._report = report
        self._proposals = Proposals(problem.space, strategy, [problem.default, *problem.first_candidates])
        self._max_new_trials = self._proposals_left = max_new_trials
        self._new_trials = 0
        self._accepted: frozenset[object] = frozenset()
        first_ok = next((trial.params for trial in earlier if trial.status is TrialStatus.OK), None)
        self._scheduler = Scheduler(problem, pool, self._options_for, first_ok, config.max_trials, max_new_trials)

    def search(self) -> None:
        """Runs trials until the time, the count of trials or the space is spent."""
        scheduler = self._scheduler
        for trial in self.trials.values():
            self._proposals.observe(trial.params, trial.score)
        while self._has_work():
            for finished in scheduler.finished_trials():
                self._tell(finished)
            if scheduler.owes_trials or not self._is_out_of_time():
                scheduler.start_trials()
                scheduler.fill(self._ask)
            elif not scheduler.is_timing:
                break
            if self._has_work():
                scheduler.wait()
        scheduler.drop_waiting()

    def _has_work(self) -> bool:
        return self._proposals_left > 0 or self._scheduler.has_candidates

    def _is_out_of_time(self) -> bool:
        budget = self._config.max_tuning_time_secs
        is_late = self._scheduler.secs_at_work >= budget - min(finals_secs(self._config), budget / 2)
        return is_late and self._new_trials >= (1 if self._leader else _MAX_TRIALS_WITHOUT_SUCCESS)

    def _ask(self) -> Params | None:
        params = self._proposals.next() if self._proposals_left > 0 else None
        self._proposals_left = 0 if params is None else self._proposals_left - 1
        return params

    def _tell(self, finished: FinishedTrial) -> None:
        trial = self._record(finished.params, finished.outcome)
        self._new_trials += 1
        self._save(trial)
        self._proposals.observe(trial.params, trial.score)
        self._log(f"trial {len(self.trials)} on {finished.executor}", trial)
        self._report_progress("searching", finished.executor, trial)

    def finals(self) -> tuple[Finalist, ...]:
        """Times the best few once more, and ranks them. Their trials get the new times."""
        if self._leader is None:
            raise TuningError(explain_failures(self._problem.tunable.name, list(self.trials.values())))
        self._warn_of_disagreement()
        finalists = choose_finalists(self._problem, self.trials.values())
        if len(finalists) == 1:
            return rank_finalists(self._problem, finalists, were_interleaved=False)
        try:
            measurements = self._time_in_turn(finalists)
        except TrialFailed as failure:
            log(f"{self._problem.tunable.name}: the finals ended in {failure.status}. {first_line(failure.message)}")
            return self._retry_each_finalist([trial.params for trial in finalists])
        finalists = [self._record_times(*pair) for pair in zip(finalists, measurements, strict=True)]
        for trial in finalists:
            self._log("finalist", trial)
        return rank_finalists(self._problem, finalists, were_interleaved=True)

    def _time_in_turn(self, finalists: list[Trial]) -> list[Measurement]:
        candidates = [trial.params for trial in finalists]
        keys = list(map(params_key, candidates))
        round_ms = sum(trial.time_ms or 0 for trial in finalists)
        budget_ms = finals_secs(self._config) * 1000

        def time_them(state: ExecutorState) -> list[Measurement]:
            for key in keys:
                state.prepared[key].result()
            options = self._options_for(state)
            options = attrs.evolve(options, timeout_secs=options.timeout_secs + 2 * round_ms / 1000)
            return state.executor.final(keys, options, budget_ms, min_rounds(budget_ms, round_ms))

        return self._scheduler.run_on_one(candidates, time_them, lambda name: self._report_progress("finals", name))

    def _retry_each_finalist(self, candidates: list[Params]) -> tuple[Finalist, ...]:
        """Tries each finalist alone after the finals have failed, to find the one that fails only now and then."""

        def try_each(state: ExecutorState) -> list[Outcome]:
            return [self._scheduler.trial(state, params, self._options_for(state)) for params in candidates]

        again = list(map(self._record, candidates, self._scheduler.run_on_one(candidates, try_each)))
        for trial in again:
            self._log("finalist, tried alone", trial)
        if any(trial.score is None for trial in again):
            return self.finals()
        warnings.warn(
            "A finalist failed once, and not when tried again. Check the kernel for races.", SpocWarning, stacklevel=2
        )
        return rank_finalists(self._problem, again, were_interleaved=False)

    @property
    def _leader(self) -> Trial | None:
        return min((trial for trial in self.trials.values() if trial.score is not None), key=score_of, default=None)

    def _options_for(self, state: ExecutorState) -> TrialOptions:
        config = self._config
        leader = self._leader
        timeout = FIRST_TIMEOUT_SECS
        if leader and leader.time_ms:
            timeout = max(_TIMEOUT_FACTOR * leader.time_ms / 1000, _MIN_TIMEOUT_SECS)
        return TrialOptions(
            warmups=config.warmup_iterations,
            samples=config.benchmark_iterations,
            accepted=self._accepted,
            is_asleep=time.monotonic() - state.last_timed > ASLEEP_AFTER_SECS,
            timeout_secs=config.trial_timeout_secs or timeout,
            # Under an objective of the user's, a slow candidate can win.
            leader_ms=leader.time_ms if leader and self._problem.objective is None else None,
        )

    def _record(self, params: Params, outcome: Outcome) -> Trial:
        if isinstance(outcome, TrialFailed):
            trial = Trial(dict(params), outcome.status, message=outcome.message[:_MAX_MESSAGE_LENGTH])
            self.trials[params_key(params)] = trial
            return trial
        self._accepted |= outcome.accepted
        return self._record_times(Trial(dict(params), TrialStatus.OK, runs=outcome.runs), outcome.measurement)

    def _record_times(self, trial: Trial, measurement: Measurement) -> Trial:
        score = self._problem.score(measurement, trial.params)
        trial = attrs.evolve(trial, time_ms=measurement.median_ms, samples_ms=measurement.samples_ms, score=score)
        self.trials[params_key(trial.params)] = trial
        return trial

    def _log(self, label: str, trial: Trial) -> None:
        if trial.time_ms is None:
            outcome = f"ended in {trial.status}. {first_line(trial.message)}"
        else:
            score = "" if self._problem.objective is None else f", and scores {trial.score:.6g}"
            outcome = f"takes {format_ms(trial.time_ms)}{score}."
        log(f"{self._problem.tunable.name}: {label}: {candidate_name(trial.params)} {outcome}")

    def _report_progress(self, stage: str, executor: str, latest: Trial | None = None) -> None:
        budget = self._config.max_tuning_time_secs
        by_time = self._scheduler.secs_at_work / budget if budget else 1.0
        by_count = self._new_trials / max(self._max_new_trials, 1)
        self._report(
            Progress(
                stage=stage,
                fraction=1.0 if stage == "finals" else min(max(by_time, by_count), 1.0),
                trials=len(self.trials),
                failures=sum(trial.status is not TrialStatus.OK for trial in self.trials.values()),
                latest=latest,
                best=self._leader,
                worker=executor,
                workers=self._scheduler.ready_executors,
            )
        )

    def _warn_of_disagreement(self) -> None:
        wrong = [trial for trial in self.trials.values() if trial.status is TrialStatus.WRONG_RESULT]
        if wrong and not self._problem.tunable.is_verified:
            warnings.warn(
                f"{len(wrong)} candidates of {self._problem.tunable.name}, such as {format_params(wrong[0].params)}, "
                "disagree with the first that ran, which may be the one that is wrong. Pass expected= to find out.",
                SpocWarning,
                stacklevel=2,
            )


def explain_failures(name: str, trials: list[Trial]) -> str:
    lines = [f"No candidate for {name} works. Of {len(trials)} tried:"]
    for status, count in Counter(trial.status for trial in trials).most_common():
        example = next(trial for trial in trials if trial.status is status)
        detail = "\n".join(f"    {line}" for line in example.message.splitlines()[:12])
        lines.append(
            f"  {count} ended in {status}, such as {format_params(example.params) or 'the only one'}:\n{detail}"
        )
    return "\n".join(lines)
