"""Reads and writes users' files, however their editor saved them."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from spoc.errors import ArgumentError, ArgumentTypeError, FormatVersionError
from spoc.log import log
from spoc.text import format_bytes

PathLike: TypeAlias = str | os.PathLike[str]

# What Windows editors call ANSI. Latin-1 takes the five bytes that it lacks, so every file has a reading.
_CODE_PAGES = ["cp1252", "latin_1"]


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"Expected a file's path, not {type(path).__name__}.")
    return Path(path)


def decode(data: bytes, *, is_source: bool = False) -> str:
    """Decodes UTF-8 or UTF-16, with or without a byte order mark, and otherwise cp1252.

    In a kernel's source, a byte that is not Unicode can only be in a comment or a string, and becomes U+FFFD. That must
    not change, since the store's keys are hashes of this text.
    """
    unicode = json.detect_encoding(data)
    if is_source:
        return data.decode(unicode, errors="replace")
    from charset_normalizer import from_bytes

    # With a sample of one character, only validity decides. A larger one makes it guess, and misread some UTF-8.
    encodings = [unicode.removesuffix("-sig"), *_CODE_PAGES]
    matches = from_bytes(data, 1, 1, threshold=100, cp_isolation=encodings, preemptive_behaviour=False)
    return str(matches.best())


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {str(path)!r}: {error.strerror}. Check the path.") from None
    except ValueError:
        raise ArgumentError(f"Cannot read {str(path)!r}: no file can have that name. Check the path.") from None


def read_text(path: Path) -> str:
    """A data file's text, with plain line ends and no padding at its end."""
    data = read_bytes(path)
    log(f"Read {path} ({format_bytes(len(data))}).")
    return decode(data).replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\0")


def parse_json(path: Path, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{path} is not valid JSON: {error}. Mend it there.") from None


def newer_version_error(where: object, found: object, known: int, remedy: str = "Upgrade spoc.") -> FormatVersionError:
    """The error for a file in a newer version of any format. `where` names the file."""
    return FormatVersionError(f"{where} has format version {found}, and this spoc reads up to {known}. {remedy}")


def _is_special(path: Path) -> bool:
    """Whether the path is not a regular file, as /dev/stdout is not. Such a path is written in place."""
    return os.path.exists(path) and not os.path.isfile(path)


def check_output_paths(outputs: Mapping[str, Path | None], inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuses, before any long work, a path that cannot be written or that would overwrite another of these.

    Each output has a label for the messages, such as its flag.
    """
    taken = {os.path.realpath(path): "which this command uses" for path in inputs if path}
    for label, path in outputs.items():
        if path is None:
            continue
        folder = os.path.dirname(real := os.path.realpath(path))
        if os.path.isdir(path) or not (_is_special(path) or (os.path.isdir(folder) and os.access(folder, os.W_OK))):
            raise ArgumentError(
                f"Cannot write {str(path)!r}. Give {label} a file's name, in a folder that exists and is writable."
            )
        if real in taken:
            raise ArgumentError(f"{label} would overwrite {str(path)!r}, {taken[real]}. Choose another name.")
        taken[real] = f"which {label} writes"


def write_json(path: Path, data: object) -> None:
    write_text(path, json.dumps(data, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with writing(path) as target:
        target.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Path]:
    """`replacing`, for a path that a user gave: it follows links, and a failure is an `ArgumentError`."""
    try:
        if _is_special(path):
            yield path
            return
        path = Path(os.path.realpath(path))
        with replacing(path) as target:
            yield target
    except OSError as error:
        raise ArgumentError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another path.") from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the place to write to. An earlier file is replaced whole, or not at all."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (temporary := Path(folder, path.name))
        os.replace(temporary, path)
