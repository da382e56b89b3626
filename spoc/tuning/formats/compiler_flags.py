"""Other tuners' compiler options, as macros and folders."""

import re
from collections.abc import Iterable
from pathlib import Path

from spoc.errors import ArgumentError, ArgumentTypeError, UnsupportedError

# spoc optimises fully, compiles C++17 for the device at hand, and shows no warnings.
_ALREADY_SO = re.compile(
    r"-O[23]?|--?std=c\+\+(03|11|14|17)|-cl-std=CL1\.[012]|-w|-W(all|extra|no-[\w-]+)|--?lineinfo"
    r"|--generate-line-info|--?(arch|gpu-architecture)=native|-default-device|--device-as-default-execution-space"
)


def read_flags(options: Iterable[str], home: Path) -> tuple[dict[str, str], list[Path]]:
    """The macros of -D and the folders of -I. An option that would change the code is refused."""
    words = iter([word for option in ([options] if isinstance(options, str) else options) for word in _split(option)])
    defines, folders, refused = {}, [], []
    for word in words:
        if match := re.fullmatch(r"(-D|-I|--define-macro=?|--include-path=?)(.*)", word, re.S):
            if not (operand := match[2] or next(words, "")):
                raise ArgumentError(f"The compiler option {word} has nothing after it. Complete it, or remove it.")
            if match[1].startswith(("-I", "--include")):
                folders.append(home / operand.replace("\\", "/"))
            else:
                name, equals, value = operand.partition("=")
                defines[name] = value if equals else "1"
        elif not _ALREADY_SO.fullmatch(word):
            refused.append(word)
    if refused:
        raise UnsupportedError(
            f"spoc cannot pass these compiler options, which may change the results: {' '.join(refused)}. "
            "Remove them. It takes -D, -I, -O2, -O3 and -std= up to c++17."
        )
    return defines, folders


def _split(option: str) -> list[str]:
    if not isinstance(option, str):
        raise ArgumentTypeError(f'A compiler option is text, such as "-DN=4", not {option!r}.')
    # One option can hold spaces, in a folder or a macro's value; several can also share a string.
    parts = [part.strip() for part in re.split(r"\s+(?=--?[A-Za-z])", option.strip()) if part]
    return [word for part in parts for word in re.split(r"(?<=^-[DI])\s+", part)]
