"""Reads what a user passes as a source, into one self-contained text."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from attrs import frozen

from spoc.compiler.syntax import mask
from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.files import PathLike, decode, read_bytes
from spoc.protocol import Language

SourceLike: TypeAlias = PathLike | Mapping[Any, PathLike]

_SUFFIXES = {".cl": Language.OPENCL_C, ".cu": Language.CUDA_CPP}
_INCLUDE = re.compile(r"""\s*#\s*include\s*(?:"([^"]+)"|<([^>]+)>)""")
_DIRECTIVE = re.compile(r"\s*#\s*(include|pragma\s+once|else|elif|endif)\b")


@frozen(cache_hash=True)
class Source:
    """A kernel's text and its language. The user's headers are written into it, so it alone decides the binary."""

    text: str
    language: Language


def read_source(source: SourceLike | Source, backend: str, include_dirs: Sequence[PathLike] = ()) -> Source:
    if isinstance(source, Source):
        return source
    if isinstance(source, Mapping):
        by_name = {str(key).lower(): value for key, value in source.items()}
        if backend not in by_name:
            raise ArgumentError(
                f"The sources are for {', '.join(by_name) or 'no backend'}, and none is for {backend}. "
                "Add one, or pass a single OpenCL C source, which runs on every backend."
            )
        source = by_name[backend]
    if isinstance(include_dirs, str | os.PathLike):
        include_dirs = [include_dirs]
    folders = [Path(folder) for folder in include_dirs or ()]
    if isinstance(source, os.PathLike):
        path = Path(source)
        text = _expand(_read(path), path.name, path.parent, folders, (path.resolve(),))
        return Source(text, _SUFFIXES.get(path.suffix.lower()) or _guess_language(text))
    if not isinstance(source, str):
        raise ArgumentTypeError(
            f"A source is text, a Path, or a dict from backend to either; not {type(source).__name__}."
        )
    if re.fullmatch(r"[^\n{;#]*\.(cl|cu)", source):
        raise ArgumentError(f"{source!r} looks like a file's name, not source text. Pass Path({source!r}).")
    text = _expand(_clean(source), "<source>", Path(), folders, ())
    return Source(text, _guess_language(text))


def _guess_language(text: str) -> Language:
    return Language.CUDA_CPP if re.search(r"\b__global__\b", mask(text)) else Language.OPENCL_C


def _read(path: Path) -> str:
    return _clean(decode(read_bytes(path), is_source=True))


def _clean(text: str) -> str:
    if "\0" in text:
        raise ArgumentError("The source holds a NUL character, so it is not text. Save it as UTF-8.")
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")).replace("\u00a0", " ")


def _expand(text: str, label: str, home: Path, folders: list[Path], open_files: tuple[Path, ...]) -> str:
    label = re.sub(r'["\\\x00-\x1f]', "_", label)
    lines = [f'#line 1 "{label}"']
    guard = None
    has_included = False
    for number, (line, masked) in enumerate(zip(text.split("\n"), mask(text).split("\n"), strict=True), start=1):
        directive = _DIRECTIVE.match(masked)
        resume = f'#line {number + 1} "{label}"'
        if directive is None:
            lines.append(line)
        elif directive[1].startswith("pragma"):
            guard = f"SPOC_ONCE_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
            lines.append(re.sub(r"#\s*pragma\s+once", "", line))
        elif (include := _INCLUDE.match(line)) and (path := _find(include, home, folders)):
            if path not in open_files:  # a cycle, which its guard would end here
                lines.append(_expand(_read(path), include[1] or include[2], path.parent, folders, (*open_files, path)))
            lines += [f'#line {number} "{label}"', line[include.end() :]]
            has_included = True
        else:
            # A skipped branch also skips the #line directives of the headers inside it.
            lines += [line, resume] if has_included and _ends_here(line, masked) else [line]
    if guard:
        lines = [f"#ifndef {guard}", f"#define {guard}", *lines, "#endif"]
    return "\n".join(lines) + "\n"


def _ends_here(line: str, masked: str) -> bool:
    return not line.endswith("\\") and "/*" not in line[len(masked.rstrip()) :].rpartition("*/")[2]


def _find(include: re.Match[str], home: Path, folders: list[Path]) -> Path | None:
    """None leaves the header to the compiler: it is one of its own, or missing."""
    name = include[1] or include[2]
    places = [home, *folders] if include[1] or os.path.isabs(name) else folders
    return next((path.resolve() for place in places if os.path.isfile(path := place / name)), None)


def has_computed_include(text: str) -> bool:
    """`#include MACRO` can name any file, so no key covers it."""
    return "include" in text and re.search(r"^\s*#\s*include\s+\w", mask(text), re.M) is not None
