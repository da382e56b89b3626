"""What a problem file holds."""

from attrs import frozen

from spoc.tuning.problems.kernel import UserKernel
from spoc.tuning.problems.problem import Problem, spec_of


@frozen(kw_only=True)
class ProblemFile:
    """A problem that was read from a file, with the file's search settings.

    Pass `problem` and `strategy` to `KernelTuner.tune`, and `max_tuning_time_secs` and `max_trials` to `TuningConfig`.
    A setting is None if the file does not give it.
    """

    problem: Problem
    strategy: str | None = None
    max_tuning_time_secs: float | None = None
    max_trials: int | None = None


def check_default_launch(problem: Problem) -> None:
    """Works out the default's launch now, so that an empty space or a bad size is reported with the file's name."""
    if isinstance(tunable := spec_of(problem).tunable, UserKernel):
        tunable.launch(problem.default)
