"""Options and output that the commands share."""

import json
from pathlib import Path
from typing import Annotated

import typer

from spoc.log import log_to_stderr

DeviceOption = Annotated[
    str | None,
    typer.Option("--device", "-d", help="A device's id (cuda:0) or a backend (opencl).", show_default=False),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
CacheOption = Annotated[
    Path | None, typer.Option("--cache-dir", help="By default $SPOC_CACHE_DIR, else the user's cache folder.")
]


def _start_log(is_wanted: bool) -> None:
    if is_wanted:
        log_to_stderr()


VerboseOption = Annotated[
    bool, typer.Option("--verbose", "-v", callback=_start_log, help="Log what spoc does, to standard error.")
]


def new_app(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def print_json(data: object) -> None:
    print(json.dumps(data, indent=2))
