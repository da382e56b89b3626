"""A worker process: takes commands on standard input, and answers on what was standard output."""

import os
import pickle
import queue
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import Any, BinaryIO

from spoc.discovery import candidates_for
from spoc.errors import SpocError, SpocWarning, TuningError
from spoc.tuning.messages import TrialFailed
from spoc.tuning.worker.evaluator import Evaluator


def _read_commands(source: BinaryIO, commands: queue.SimpleQueue[Any]) -> None:
    """Queues the parent's commands, and exits the process when the pipe closes.

    It has a thread of its own, so that the worker ends with its parent even during an endless kernel.
    """
    try:
        while True:
            commands.put(pickle.load(source))
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _watch_parent(parent: int) -> None:
    """Exits once the parent has died. The pipe may not show that, since a fork of the parent can keep it open."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(device_id: str, device_name: str, cache_dir: str) -> None:
    source = os.fdopen(os.dup(0), "rb")
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # a kernel's printf must not land among the answers
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore", SpocWarning)  # the parent gives the same warnings
    commands: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_read_commands, args=(source, commands), daemon=True).start()
    threading.Thread(target=_watch_parent, args=(os.getppid(),), daemon=True).start()

    def answer(kind: str, value: object) -> None:
        pickle.dump((kind, value), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()

    evaluator = None
    while True:
        name, args = commands.get()
        try:
            if evaluator is None:
                (device,) = candidates_for(device_id)
                if device.name != device_name:
                    raise TuningError(
                        f"A worker found {device.name} as {device_id}, not {device_name}. Do not change which "
                        "devices are visible after opening one."
                    )
                evaluator = Evaluator(device, Path(cache_dir), lambda secs: answer("watch", secs))
            answer("done", getattr(evaluator, name)(*args))
        except (TrialFailed, SpocError) as error:
            answer("raise", error)
        except Exception as error:
            answer("raise", TuningError(f"A worker failed with {error!r}.\n{traceback.format_exc(limit=-3)}"))
