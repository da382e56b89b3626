"""Runs tasks on one Dask worker."""

import contextlib
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spoc.tuning.distributed.dask.worker.tasks import serve
from spoc.tuning.messages import ExecutorLost


@contextlib.contextmanager
def _as_lost() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ExecutorLost(f"Dask could not run a task there: {type(error).__name__}: {error}") from None


class DaskChannel:
    """Runs tasks on one Dask worker. If that dies, Dask keeps its tasks for ever, so `close` cancels them."""

    def __init__(self, client: Any, address: str) -> None:
        self._client = client
        self._address = address
        self._tasks: set[Any] = set()
        self._lock = threading.Lock()
        self._is_closed = False

    def send(self, data: bytes) -> Any:
        """Puts data in the Dask worker's memory, and returns a future that tasks can take as an argument."""
        with _as_lost():
            return self._client.scatter([data], workers=[self._address], hash=False)[0]

    def run(self, label: str, function: Callable[..., Any], *args: Any, timeout: float | None = None) -> Any:
        """Calls a function on the Dask worker, and waits for its result. Any failure is an `ExecutorLost`."""
        with self._lock, _as_lost():
            if self._is_closed:
                raise ExecutorLost("Tuning has ended.")
            task = self._client.submit(function, *args, key=f"spoc-{label}-{uuid.uuid4().hex}", workers=[self._address])
            self._tasks.add(task)
        try:
            with _as_lost():
                if error := task.exception(timeout):  # waits for the task without fetching its result
                    raise error
                if task.cancelled():
                    raise ConnectionError("it was cancelled")
                return None if task.type is type(None) else task.result(timeout)
        finally:
            with self._lock:
                self._tasks.discard(task)

    def ask(self, *request: Any, label: str = "", data: Sequence[Any] = (), timeout: float | None = None) -> Any:
        """Sends a command to `serve` on the Dask worker. Returns its answer, or raises the error that it sent back."""
        answer = self.run(label or request[0], serve, pickle.dumps(request), *data, timeout=timeout)
        value = None if answer is None else pickle.loads(answer)
        if isinstance(value, Exception):
            raise value
        return value

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            tasks = list(self._tasks)
        if tasks:
            with contextlib.suppress(Exception):
                self._client.cancel(tasks)
