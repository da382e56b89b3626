"""How much tuning may cost, and where its results go."""

import os
from pathlib import Path

from attrs import field, frozen

from spoc import checks, options
from spoc.errors import ArgumentTypeError

FIRST_TIMEOUT_SECS = 60.0


def _folder(value: str | os.PathLike[str] | None) -> Path:
    if value is None:
        return options.default_cache_dir()
    if not isinstance(value, str | os.PathLike):
        raise ArgumentTypeError(f"cache_dir must be a path, not {value!r}.")
    return Path(os.path.expanduser(value)).absolute()


@frozen
class TuningConfig:
    """The settings of a tuner: how much tuning may cost, and where its results are stored."""

    enable_tuning: bool = True
    """If false, nothing is searched. The stored winner is used, or the default candidate if there is none."""
    warmup_iterations: int = 3
    """The number of runs of each candidate before its samples are taken."""
    benchmark_iterations: int = 10
    """The number of timed runs of each candidate. One that is clearly slower than the best gets fewer."""
    max_tuning_time_secs: float = 10.0
    """The time budget of a run. It starts at the first trial, and includes timing the finalists.

    The default candidate is always tried.
    """
    min_improvement_threshold: float = 0.05
    """How much faster than the default a candidate must be to replace it: 0.05 means 1.05 times as fast."""
    cache_dir: Path = field(default=None, converter=_folder)
    """The folder of the store and of compiled kernels. By default `$SPOC_CACHE_DIR`, else the user's cache folder."""
    max_trials: int | None = None
    """The most candidates to try. None sets no limit."""
    trial_timeout_secs: float | None = None
    """The time limit for one run of a candidate, not counting compiling.

    If None, it is 60 s until a candidate has worked. After that it is 50 times the best time, but at least 2 s.
    """
    seed: int = 0
    """The strategy's random seed. Given the same times and number of cores, one seed tries the same candidates."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.enable_tuning, bool):
            raise ArgumentTypeError(f"enable_tuning must be True or False, not {self.enable_tuning!r}.")
        checks.whole_number("warmup_iterations", self.warmup_iterations, 0)
        checks.whole_number("benchmark_iterations", self.benchmark_iterations, 1)
        checks.real_number("max_tuning_time_secs", self.max_tuning_time_secs, allow_infinity=True)
        checks.real_number("min_improvement_threshold", self.min_improvement_threshold, allow_infinity=True)
        checks.whole_number("seed", self.seed, 0)
        if self.max_trials is not None:
            checks.whole_number("max_trials", self.max_trials, 1)
        if self.trial_timeout_secs is not None:
            checks.real_number("trial_timeout_secs", self.trial_timeout_secs, allow_zero=False)
