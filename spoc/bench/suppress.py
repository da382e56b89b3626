"""Silences output, also that of C libraries and child processes."""

import contextlib
import ctypes
import os
import sys
import threading

_DESCRIPTORS = (1, 2)
_lock = threading.Lock()
_undo = contextlib.ExitStack()
_depth = 0


def _flush() -> None:
    """Text that waits in a buffer would go to wherever the descriptor points later."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            with contextlib.suppress(ValueError, OSError):
                stream.flush()
    (ctypes.cdll.ucrtbase if sys.platform == "win32" else ctypes.CDLL(None)).fflush(None)


def _silence() -> contextlib.ExitStack:
    with contextlib.ExitStack() as undo:
        _flush()
        sink = undo.enter_context(open(os.devnull, "w", encoding="utf-8"))
        for descriptor in _DESCRIPTORS:
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        # In a notebook, Python's streams do not go through the descriptors.
        undo.enter_context(contextlib.redirect_stdout(sink))
        undo.enter_context(contextlib.redirect_stderr(sink))
        undo.callback(_flush)
        return undo.pop_all()


class suppress_stdout_stderr:
    """A context manager that silences the whole process's output, including that of C libraries. It nests."""

    def __enter__(self) -> "suppress_stdout_stderr":
        global _depth, _undo
        with _lock:
            if _depth == 0:
                _undo = _silence()
            _depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        global _depth
        with _lock:
            _depth -= 1
            if _depth == 0:
                _undo.close()
