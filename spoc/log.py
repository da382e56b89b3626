"""spoc's log. Every line goes to the standard logger `spoc`, at the level INFO. docs/logging.md lists them."""

import logging

from spoc.text import printable

_logger = logging.getLogger("spoc")
_FORMAT = logging.Formatter("%(asctime)s.%(msecs)03d spoc: %(message)s", "%H:%M:%S")


def is_logging() -> bool:
    """Whether lines are wanted. Ask before working out a costly one."""
    return _logger.isEnabledFor(logging.INFO)


def log(message: str) -> None:
    """Logs a line. It may hold users' text, such as a compiler's output, so control characters are spelled out."""
    if is_logging():
        _logger.info("%s", printable(message), stacklevel=2)


def log_to_stderr() -> None:
    """What `--verbose` does."""
    if not any(handler.formatter is _FORMAT for handler in _logger.handlers):
        handler = logging.StreamHandler()
        handler.setFormatter(_FORMAT)
        _logger.addHandler(handler)
    _logger.setLevel(logging.INFO)
    _logger.propagate = False  # or a profiled script's own handler would print each line again
