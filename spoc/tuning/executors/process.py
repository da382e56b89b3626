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
from spoc.log import log
from spoc.text import describe_exit
from spoc.tuning.device_lock import IN_WORKER, POOLED
from spoc.tuning.messages import TrialFailed
from spoc.tuning.records import TrialStatus

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from spoc.tuning.worker.main import main; main(*sys.argv[2:])"
)
# The time limit for starting, compiling, loading and checking. Running a candidate has its own.
_COMMAND_TIMEOUT_SECS = 300.0
# How much of the end of a lost worker's output is kept.
_OUTPUT_IN_A_TRIAL, _OUTPUT_IN_THE_LOG = 600, 8000
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
_SENT_FROM_OUTSIDE = {getattr(signal, name, None) for name in ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")}


class WorkerKilled(TrialFailed):
    """A worker was ended by a signal from another process, so the candidate is probably not at fault."""


class WorkerProcess:
    """One child process that runs `worker/main.py`. Commands and answers are pickled, and go down its pipes."""

    def __init__(self, device: Device, cache_dir: Path, is_pooled: bool = False) -> None:
        self._output_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._output = ""
        paths = json.dumps([os.path.abspath(path) for path in sys.path if isinstance(path, str)])
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, paths, device.id, device.name, str(cache_dir)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output_file,
            env=os.environ
            | _ONE_THREAD
            | {"SPOC_CACHE_DIR": str(cache_dir), "SPOC_DEVICE": device.id, IN_WORKER: POOLED if is_pooled else "1"},
            start_new_session=True,  # Ctrl-C is the parent's to handle
        )
        self._answers: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._stopping = threading.Lock()
        self._was_stopped = False
        self._name = f"worker {self._process.pid} on {device.id}"
        log(f"Started {self._name}.")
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
        with contextlib.suppress(OSError, ValueError):  # if the worker is dead, the loop below finds out
            pipe = cast(IO[bytes], self._process.stdin)
            pickle.dump((name, args), pipe, pickle.HIGHEST_PROTOCOL)
            pipe.flush()
        limit = _COMMAND_TIMEOUT_SECS
        while True:
            try:
                kind, value = self._answers.get(timeout=limit)
            except queue.Empty:
                self.stop(f"was stopped, since it gave no answer in {limit:.3g} s")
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
        was_stopped = self._was_stopped or self.is_alive
        self.stop("stopped answering")
        code = self._process.returncode
        kind = WorkerKilled if -code in _SENT_FROM_OUTSIDE and not was_stopped else TrialFailed
        output = self._output[-_OUTPUT_IN_A_TRIAL:].strip()
        return kind(TrialStatus.CRASHED, f"The worker died with {describe_exit(code)}. {output}".strip())

    def kill(self) -> None:
        self._was_stopped = True
        self._process.kill()

    def stop(self, why: str = "") -> None:
        """Kills the worker, and waits until it and its kernel are gone.

        The loss is logged if `why` is given, or if the worker had already died.
        """
        with self._stopping:
            if self._was_stopped:
                why = ""
            elif not self.is_alive:
                why = f"died with {describe_exit(self._process.returncode)}"
            self.kill()
            self._process.wait()
            if not self._output_file.closed:
                with self._output_file as file:
                    file.seek(max(file.seek(0, os.SEEK_END) - _OUTPUT_IN_THE_LOG, 0))
                    self._output = file.read().decode(errors="replace").strip()
            with contextlib.suppress(OSError):
                cast(IO[bytes], self._process.stdin).close()
        if why:
            output = f"Its last output:\n{self._output}" if self._output else "It printed nothing."
            log(f"Lost {self._name}: it {why}. {output}")
