"""What a problem file holds."""

from attrs import frozen

from spoc.tuning.problems.kernel import UserKernel
from spoc.tuning.problems.problem import Problem, spec_of


@frozen(kw_only=True)
class ProblemFile:
    """A problem, and how its file asks to search it. None where the file does not say."""

    problem: Problem
    strategy: str | None = None
    max_tuning_time_secs: float | None = None
    max_trials: int | None = None


def check_default_launch(problem: Problem) -> None:
    """Shows an empty space or an unusable size while the file can still be named."""
    if isinstance(tunable := spec_of(problem).tunable, UserKernel):
        tunable.launch(problem.default)
