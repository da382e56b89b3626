"""The parent's handle on one worker process.

Workers are started with `python -c`, not by multiprocessing, which would run the user's script again.
"""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any, cast

from spoc.device import Device
from spoc.tuning.device_lock import IN_WORKER, POOLED
from spoc.tuning.messages import TrialFailed
from spoc.tuning.records import TrialStatus

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from spoc.tuning.worker.main import main; main(*sys.argv[2:])"
)
# For all but running a candidate: starting, compiling, loading and checking.
_COMMAND_TIMEOUT_SECS = 300.0
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SENT_FROM_OUTSIDE = {getattr(signal, name, None) for name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")}


class WorkerKilled(TrialFailed):
    """Another process ended the worker, which a kernel's fault does not do."""


class WorkerProcess:
    def __init__(self, device: Device, cache_dir: Path, is_pooled: bool = False) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        paths = json.dumps([os.path.abspath(path) for path in sys.path if isinstance(path, str)])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, paths, device.id, device.name, str(cache_dir)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ
            | _ONE_THREAD
            | {"SPOC_CACHE_DIR": str(cache_dir), "SPOC_DEVICE": device.id, IN_WORKER: POOLED if is_pooled else "1"},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._answers: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._stopping, self._was_stopped = threading.Lock(), False
        threading.Thread(target=self._read_answers, name="spoc worker", daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def _read_answers(self) -> None:
        with cast(IO[bytes], self._process.stdout) as pipe, contextlib.suppress(Exception):
            while True:
                self._answers.put(pickle.load(pipe))
        self._answers.put(("died", None))

    def call(self, name: str, *args: Any) -> Any:
        """Runs one of `Evaluator`'s methods. A crash or a time-out is a `TrialFailed`, and ends the worker."""
        with contextlib.suppress(OSError, ValueError):  # if it is dead, its last answer says so
            pipe = cast(IO[bytes], self._process.stdin)
            pickle.dump((name, args), pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()
        limit = _COMMAND_TIMEOUT_SECS
        while True:
            try:
                kind, value = self._answers.get(timeout=limit)
            except queue.Empty:
                self.stop()
                raise TrialFailed(TrialStatus.TIMEOUT, f"It was stopped after {limit:.3g} s.") from None
            if kind == "done":
                return value
            if kind == "raise":
                raise value
            if kind == "died":
                self._answers.put((kind, value))
                raise self._death()
            limit = _COMMAND_TIMEOUT_SECS if value is None else value

    def _death(self) -> TrialFailed:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        output = ""
        with self._stopping, contextlib.suppress(ValueError):
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 600, 0))
            output = self._log.read().decode(errors="replace").strip()
        was_stopped = self._was_stopped or self.is_alive
        self.stop()
        code = self._process.returncode
        cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        kind = WorkerKilled if -code in _SENT_FROM_OUTSIDE and not was_stopped else TrialFailed
        return kind(TrialStatus.CRASHED, f"The worker died with {cause}. {output}".strip())

    def kill(self) -> None:
        self._was_stopped = True
        self._process.kill()

    def stop(self) -> None:
        """Returns once the process is gone, and its kernel with it."""
        self.kill()
        self._process.wait()
        with self._stopping, contextlib.suppress(OSError):
            self._log.close()
            cast(IO[bytes], self._process.stdin).close()
