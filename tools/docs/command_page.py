"""The reference's page for the `spoc` command, from the typer app."""

import html
import inspect
from collections.abc import Iterator
from typing import Any

import typer.main

from spoc.cli.app import app


def commands() -> list[Any]:
    """A context for `spoc` and for each command under it."""
    return list(_contexts(typer.main.get_command(app), "spoc", None))


def command_page() -> str:
    return "\n\n".join(["# Commands", *map(_section, commands())])


def _contexts(command: Any, name: str, parent: Any) -> Iterator[Any]:
    context = command.context_class(command, info_name=name, parent=parent)
    yield context
    for inner_name, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from _contexts(inner, inner_name, context)


def _section(context: Any) -> str:
    command = context.command
    usage = " ".join([context.command_path, *command.collect_usage_pieces(context)])
    parts = [f"## {context.command_path}", _escaped(inspect.cleandoc(command.help or "")), f"```text\n{usage}\n```"]
    records = filter(None, (parameter.get_help_record(context) for parameter in command.params))
    if rows := [f"| `{spelling}` | {_cell(meaning)} |" for spelling, meaning in records]:
        parts.append("\n".join(["| Argument or option | Meaning |", "|---|---|", *rows]))
    return "\n\n".join(parts)


def _escaped(text: str) -> str:
    """Help is plain text, except for what it puts between backticks."""
    pieces = text.replace("\b", "").split("`")
    pieces[::2] = [html.escape(piece, quote=False).replace("[", r"\[").replace("*", r"\*") for piece in pieces[::2]]
    return "`".join(pieces)


def _cell(text: str) -> str:
    return " ".join(_escaped(text).replace("|", "&#124;").split())
