"""Other tuners' compiler options, as macros and folders."""

import re
from collections.abc import Iterable
from pathlib import Path

from spoc.compiler.flags import parse_flags, split_flags
from spoc.errors import UnsupportedError

# spoc optimises fully, compiles C++17 for the device at hand, and shows no warnings.
_ALREADY_SO = re.compile(
    r"-O[23]?|--?std=c\+\+(03|11|14|17)|-cl-std=CL1\.[012]|-w|-W(all|extra|no-[\w-]+)|--?lineinfo"
    r"|--generate-line-info|--?(arch|gpu-architecture)=native|-default-device|--device-as-default-execution-space"
)


def read_flags(options: Iterable[str], home: Path) -> tuple[dict[str, str], list[Path]]:
    """The macros of -D and the folders of -I. An option that would change the code is refused."""
    flags = list(parse_flags(split_flags([options] if isinstance(options, str) else list(options))))
    others = (flag.words[0] for flag in flags if not flag.macro and not flag.folder)
    refused = [word for word in others if not _ALREADY_SO.fullmatch(word)]
    if refused:
        raise UnsupportedError(
            f"spoc cannot pass these compiler options, which may change the results: {' '.join(refused)}. "
            "Remove them. It takes -D, -I, -O2, -O3 and -std= up to c++17."
        )
    defines = dict(flag.macro for flag in flags if flag.macro)
    return defines, [home / flag.folder.replace("\\", "/") for flag in flags if flag.folder]
