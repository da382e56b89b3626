"""Reads and writes problems and results as files: spoc's TOML, T1, T4 and Kernel Tuner's caches.

See docs/problem-files.md for the formats.
"""

from spoc.tuning.formats.loading import load_problem
from spoc.tuning.formats.problem_file import ProblemFile
from spoc.tuning.formats.reading import read_results
from spoc.tuning.formats.reuse import replay
from spoc.tuning.formats.t4 import write_t4

__all__ = ["ProblemFile", "load_problem", "read_results", "replay", "write_t4"]
