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
    enable_tuning: bool = True
    """If off, nothing is searched: the stored winner serves, else the default."""
    warmup_iterations: int = 3
    benchmark_iterations: int = 10
    """Samples of each candidate. Clear losers stop sooner."""
    max_tuning_time_secs: float = 10.0
    """From the first trial on. The default candidate is always tried."""
    min_improvement_threshold: float = 0.05
    """The gain needed to replace the default: 0.05 is 1.05 times as fast."""
    cache_dir: Path = field(default=None, converter=_folder)
    """By default `$SPOC_CACHE_DIR`, else the user's cache folder."""
    max_trials: int | None = None
    trial_timeout_secs: float | None = None
    """For one run of a candidate. By default 60 s, and once one works 50 times its time, but 2 s at least."""
    seed: int = 0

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
