"""Finds the fastest correct way to compile and launch a kernel. It knows no operation."""

from spoc.tuning import formats
from spoc.tuning.config import TuningConfig
from spoc.tuning.fleet.suite import SuiteEntry, SuiteResult
from spoc.tuning.problem import Problem
from spoc.tuning.records import Progress, Trial, TrialStatus
from spoc.tuning.result import TuningResult
from spoc.tuning.searching import Strategy, search
from spoc.tuning.space import Space

__all__ = [
    "Problem",
    "Progress",
    "Space",
    "Strategy",
    "SuiteEntry",
    "SuiteResult",
    "Trial",
    "TrialStatus",
    "TuningConfig",
    "TuningResult",
    "formats",
    "search",
]
