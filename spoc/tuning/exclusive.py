"""Keeps tuning runs from disturbing each other."""

import contextlib
import getpass
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from spoc.device import Device
from spoc.errors import TuningError
from spoc.tuning.process import IN_WORKER
from spoc.tuning.records import Progress


@contextlib.contextmanager
def exclusive_use(device: Device, report: Callable[[Progress], None]) -> Iterator[None]:
    """One run at a time on a piece of hardware, over all of this user's threads and processes."""
    if os.environ.get(IN_WORKER):  # its own parent holds the lock
        raise TuningError("A candidate cannot itself start tuning. Call its autotuned kernels once beforehand.")
    try:
        user = getpass.getuser()
    except (OSError, KeyError):
        user = "unknown"
    name = re.sub(r"[^\w.-]", "_", f"spoc-{user}-{device.info.hardware_id}.lock")
    lock = filelock.FileLock(Path(tempfile.gettempdir(), name))
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        report(Progress(stage="waiting"))
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
