"""Keeps tuning runs from disturbing each other."""

import contextlib
import getpass
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from spoc.device import Device
from spoc.errors import TuningError
from spoc.log import log
from spoc.tuning.records import Progress

# About a second. A shorter wait is usually for one step of another executor of the same run.
_TRIES_BEFORE_LOGGING = 6

IN_WORKER = "SPOC_IN_WORKER"
POOLED = "pooled"
"""The value of that environment variable in a run on many devices, where a worker's device may not be the caller's."""


def refuse_in_a_worker() -> None:
    if os.environ.get(IN_WORKER):  # it would wait for ever for the lock that its parent holds
        raise TuningError("A candidate cannot itself start tuning. Call its autotuned kernels once beforehand.")


def _lock_of(device: Device) -> filelock.BaseFileLock:
    try:
        user = getpass.getuser()
    except (OSError, KeyError):
        user = "unknown"
    name = re.sub(r"[^\w.-]", "_", f"spoc-{user}-{device.info.hardware_id}.lock")
    return filelock.FileLock(Path(tempfile.gettempdir(), name), thread_local=False)


def _log_wait(device: Device, lock: filelock.BaseFileLock) -> None:
    log(f"Waiting for another tuner on {device.id}, which holds {lock.lock_file}.")


@contextlib.contextmanager
def exclusive_use(device: Device, report: Callable[[Progress], None]) -> Iterator[None]:
    """Holds a device's lock, so that only one of this user's tuning runs uses its hardware at a time."""
    refuse_in_a_worker()
    lock = _lock_of(device)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        _log_wait(device, lock)
        report(Progress(stage="waiting"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


class SharedDeviceLock:
    """The device's lock, taken for one step at a time, so that executors which share hardware can serve one run.

    One executor's threads hold it together. `check` is called while waiting, and raises to give up.
    """

    def __init__(self, device: Device, check: Callable[[], None]) -> None:
        self._device = device
        self._lock = _lock_of(device)
        self._check = check
        self._holders = 0
        self._counting = threading.Lock()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with self._counting:
            tries = 0
            while not self._lock.is_locked:
                self._check()
                if (tries := tries + 1) == _TRIES_BEFORE_LOGGING:
                    _log_wait(self._device, self._lock)
                with contextlib.suppress(filelock.Timeout):
                    self._lock.acquire(timeout=0.2, poll_interval=0.005)
            self._holders += 1
        try:
            yield
        finally:
            with self._counting:
                self._holders -= 1
                if not self._holders:
                    self._lock.release()
