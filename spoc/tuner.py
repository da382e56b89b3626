"""`KernelTuner`: the front over tuning and the built-in operations."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self, cast

from attrs import frozen

from spoc.bench.flush import cache_sizes
from spoc.bench.peaks import peak_bytes_per_second, peak_flops_per_second
from spoc.device import Device
from spoc.discovery import get_device
from spoc.errors import ArgumentTypeError, SpocError
from spoc.ops import KernelParams, Operation
from spoc.ops.catalogue import problem_for
from spoc.ops.problem import OperationTarget
from spoc.protocol import Backend
from spoc.report.progress import show_progress
from spoc.tuning import Problem, Progress, TuningConfig, TuningResult, exports
from spoc.tuning.engine import Engine, runs_of
from spoc.tuning.records import Params
from spoc.tuning.searching import StrategyFactory

ProgressOption = bool | Callable[[Progress], None]


@frozen(kw_only=True)
class PlatformInfo:
    """Read from the device, or measured on first use."""

    backend: str
    device_name: str
    compute_units: int
    total_memory: int
    """Bytes."""
    memory_bandwidth: float
    """GB/s, measured."""
    peak_tflops: float
    """float32, measured."""
    cache_sizes: tuple[int, ...]
    """Bytes, for the data caches that the drivers report, nearest first."""
    warp_size: int
    max_threads_per_block: int


@frozen(kw_only=True)
class TuningStatistics:
    """The first three describe the whole store; the rest, this tuner."""

    total_cached_configs: int
    backends_covered: list[str]
    operations_tuned: list[Operation]
    trials_run: int
    cache_hits: int
    tuning_time_secs: float


@contextlib.contextmanager
def _reporter(progress: ProgressOption, title: str) -> Iterator[Callable[[Progress], None] | None]:
    if progress is True:
        with show_progress(title) as report:
            yield report
    elif progress and not callable(progress):
        raise ArgumentTypeError(f"progress must be True, False or a function, not {progress!r}.")
    else:
        yield progress or None


class KernelTuner(Engine):
    """Tunes kernels on one device. Threads can share it, and processes can share its store."""

    def __init__(self, config: TuningConfig | None = None, *, device: Device | str | None = None) -> None:
        super().__init__(get_device(device), TuningConfig() if config is None else config)

    @classmethod
    def for_backend(cls, backend: Backend | str | Device, config: TuningConfig | None = None) -> Self:
        """For a backend's best device, or for one given by id or as an object. It never falls back."""
        if backend is None:
            raise ArgumentTypeError("for_backend needs a backend. For the default device, use KernelTuner(config).")
        return cls(config, device=backend)

    def tune(
        self,
        problem: Problem,
        *,
        retune: bool = False,
        strategy: str | StrategyFactory = "model",
        prior: Iterable[tuple[Params, float | None]] = (),
        progress: ProgressOption = False,
    ) -> TuningResult:
        """The stored answer if there is one; otherwise it searches, or resumes a search.

        `retune=True` searches further. `strategy` is "model", "random", "exhaustive" or a `Strategy`'s
        class. `prior` holds (params, ms) from elsewhere, as a warm start. `progress=True` draws a bar.
        """
        with _reporter(progress, problem._target.name if isinstance(problem, Problem) else "") as report:
            return self._tune(problem, retune, strategy, report, list(prior or ()), recheck=True)

    def tune_matmul(
        self,
        m: int,
        n: int,
        k: int,
        dtype: Any = "float32",
        *,
        retune: bool = False,
        progress: ProgressOption = False,
    ) -> KernelParams:
        """Tunes `spoc.ops.matmul` for an (m, k) by (k, n) product."""
        return self.tune_operation(Operation.MATMUL, (m, n, k), dtype, retune=retune, progress=progress)

    def tune_operation(
        self,
        operation: Operation | str,
        input_shape: Sequence[int],
        dtype: Any = "float32",
        *,
        retune: bool = False,
        progress: ProgressOption = False,
    ) -> KernelParams:
        """Tunes one of `spoc.ops`. docs/operations.md gives each operation's `input_shape`."""
        problem = problem_for(self.device, operation, input_shape, dtype)
        result = self.tune(problem, retune=retune, progress=progress)
        return cast(OperationTarget, problem._target).kernel_params(result.best)

    def save_cache(self) -> Path:
        """Makes sure that every result is on disk, and returns the store's path.

        Each trial is saved as it ends, so this has work to do only if the disk was unwritable then.
        """
        if not self._store.flush():
            raise SpocError(f"Cannot write {self._store.path}. Free some space, or call export_cache(path).")
        return self._store.path

    def clear_cache(self) -> None:
        """Forgets this device's results, under any driver version. Other devices' stay."""
        self._store.delete(runs_of(self._store, self.device))

    def export_cache(self, path: str | os.PathLike[str]) -> int:
        """Writes the store's finished runs, for all devices, as JSON. Returns how many."""
        return exports.export_runs(self._store, self._store.runs(), Path(path))

    def import_cache(self, path: str | os.PathLike[str]) -> int:
        """Adds an export's runs to the store, unless it has newer ones. Returns how many were added."""
        return exports.import_runs(self._store, Path(path))

    def platform_info(self) -> PlatformInfo:
        device, info = self.device, self.device.info
        return PlatformInfo(
            backend=device.backend,
            device_name=info.name,
            compute_units=info.compute_units,
            total_memory=info.total_memory,
            memory_bandwidth=peak_bytes_per_second(device) / 1e9,
            peak_tflops=peak_flops_per_second(device, "float32") / 1e12,
            cache_sizes=cache_sizes(device),
            warp_size=info.warp_size,
            max_threads_per_block=info.max_threads_per_block,
        )

    def get_statistics(self) -> TuningStatistics:
        finished = [run for run in self._store.runs() if run.finalists]
        backends = sorted({run.backend for run in finished})
        with self._counting:
            return TuningStatistics(
                total_cached_configs=len(finished),
                backends_covered=[Backend(name) if name in list(Backend) else name for name in backends],
                operations_tuned=[op for op in Operation if any(run.operation == op for run in finished)],
                trials_run=self._trials_run,
                cache_hits=self._cache_hits,
                tuning_time_secs=self._tuning_secs,
            )
