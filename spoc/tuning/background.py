"""Runs a blocking call on a thread of its own."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(function: Callable[..., T], *args: Any) -> Future[T]:
    """Calls a function on a new daemon thread, and returns the future of its result.

    A thread pool would not do: its threads are joined at exit, and a call to a lost machine may never end.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="spoc tuning", daemon=True).start()
    return future
