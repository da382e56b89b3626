"""Reads and writes users' files, however their editor saved them."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from spoc.errors import ArgumentError, ArgumentTypeError


def _encoding(data: bytes) -> str:
    if data.startswith((b"\xff\xfe", b"\xfe\xff")):
        return "utf-16"
    # These formats start with ASCII, so a zero byte gives away UTF-16 that has no mark.
    return "utf-16-le" if data[1:2] == b"\0" else "utf-16-be" if data[:1] == b"\0" else "utf-8-sig"


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from None
    except ValueError:
        raise ArgumentError(f"Cannot read {str(path)!r}: no file can have that name. Check the path.") from None
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")  # what Windows editors call ANSI
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}. Mend it there.") from None


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(data, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as target:
        target.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the place to write to. An earlier file is replaced whole, or not at all."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout
            yield path
            return
        path = Path(os.path.realpath(path))
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            yield (temporary := Path(folder, path.name))
            os.replace(temporary, path)
    except OSError as error:
        raise ArgumentError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another path.") from None


PathLike: TypeAlias = str | os.PathLike[str]


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"Expected a file's path, not {type(path).__name__}.")
    return Path(path)
