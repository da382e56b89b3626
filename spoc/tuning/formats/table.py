"""Walks a file that a person wrote, key by key, with errors that name the file and the place."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from spoc.errors import ArgumentError, ArgumentTypeError, SpocError
from spoc.schema import SchemaError, describe_kinds, read_plain
from spoc.text import nearest, suggestion

_REQUIRED: Any = object()


class Table:
    """One table of a parsed file. `spoc.schema` checks its values' types."""

    def __init__(self, data: Any, path: Path, place: str = "") -> None:
        self.path = path
        self.place = place
        if not isinstance(data, dict):
            raise self.error("", f"This must be a table of names and values, not {reprlib.repr(data)}.")
        self.data: dict[str, Any] = data

    def __contains__(self, key: str) -> bool:
        return self.data.get(key) is not None

    def _place_of(self, key: str) -> str:
        return ".".join(filter(None, [self.place, key]))

    def where(self, key: str = "") -> str:
        return ", at ".join(filter(None, [str(self.path), self._place_of(key)]))

    def error(self, key: str, message: str, kind: type[SpocError] = ArgumentError) -> SpocError:
        return kind(f"{self.where(key)}: {message}")

    @contextlib.contextmanager
    def at(self, key: str = "") -> Iterator[None]:
        """Adds the file's name and this key to any of spoc's errors that is raised inside the block."""
        try:
            yield
        except SpocError as error:
            if str(error).startswith((f"{self.path}:", f"{self.path},")):
                raise
            kind = ArgumentError if isinstance(error, ArgumentError | ArgumentTypeError) else type(error)
            raise self.error(key, str(error), kind) from None

    def allow_only(self, known: Collection[str]) -> None:
        for key in self.data:
            if key not in known:
                raise self.error(key, f"There is no such key. {suggestion(key, known)}")

    def refuse_misspellings(self, known: Collection[str]) -> None:
        """Refuses only the unknown keys that are close to a known one, for formats that allow other keys."""
        for key in self.data:
            if key not in known and (near := nearest(key, known, 0.9)) and near not in self.data:
                raise self.error(key, f"There is no such key. Did you mean {near!r}?")

    def get(self, key: str, *kinds: type, default: Any = _REQUIRED) -> Any:
        if key in self:
            return self._checked(key, self.data[key], kinds)
        if default is _REQUIRED:
            raise self.error("", f"{key!r} is missing. Add it, as {describe_kinds(kinds)}.")
        return default

    def _checked(self, key: str, value: Any, kinds: Collection[type]) -> Any:
        try:
            checked = read_plain(value, kinds)
        except SchemaError as error:
            raise self.error(key, f"This {error}.") from None
        if type(checked) is int and checked.bit_length() > 64:
            raise self.error(key, "This number has more than 64 bits. Use a smaller one.")
        return checked

    def items(self, key: str, *kinds: type, required: bool = False) -> list[Any]:
        """Reads a list. A single item counts as a list of one."""
        value = self.get(key, *kinds, list, default=_REQUIRED if required else [])
        if not isinstance(value, list):
            return [value]
        return [self._checked(f"{key}[{at}]", item, kinds) for at, item in enumerate(value)]

    def choice(self, key: str, known: Collection[str], default: Any = _REQUIRED) -> Any:
        if key not in self and default is not _REQUIRED:
            return default
        word = self.get(key, str)
        for name in known:
            if name.lower() == word.strip().lower():
                return name
        raise self.error(key, f"{reprlib.repr(word)} is not known. {suggestion(word, known)}")

    def table(self, key: str, *, required: bool = False) -> Table:
        return Table(self.get(key, dict, default=_REQUIRED if required else {}), self.path, self._place_of(key))

    def tables(self, key: str, *, required: bool = False) -> list[Table]:
        items = self.items(key, dict, required=required)
        return [Table(item, self.path, f"{self._place_of(key)}[{at}]") for at, item in enumerate(items)]

    def beside(self, name: str) -> Path:
        return self.path.parent / name.replace("\\", "/")

    def file(self, key: str, *other_folders: Path) -> Path:
        name: str = self.get(key, str).replace("\\", "/")
        for folder in (self.path.parent, *other_folders):
            if os.path.isfile(folder / name):
                return folder / name
        raise self.error(key, f"There is no file {str(self.beside(name))!r}. Paths start from this file's folder.")
