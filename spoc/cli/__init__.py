"""The `spoc` command."""

import sys
import warnings
from typing import Any

from spoc.errors import SpocError
from spoc.text import printable

__all__ = ["main"]


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {printable(message)}", file=sys.stderr)


def main() -> None:
    """Runs the `spoc` command on `sys.argv`, and exits. One of spoc's errors is printed without a traceback."""
    from spoc.cli.app import app

    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # a legacy code page has no µ
    warnings.showwarning = _show_warning
    try:
        app(prog_name="spoc")
    except SpocError as error:
        sys.exit(f"Error: {printable(error)}")
    except MemoryError:
        sys.exit("Error: the host ran out of memory. Use a smaller size.")
