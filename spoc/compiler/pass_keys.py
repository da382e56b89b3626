"""The keys of a `PassContext`. Their names and strings are TileLang 0.1.7's, so that its configurations carry over."""

import numbers
import os
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, Self

import numpy as np

from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.text import nearest

LAYOUT_FORMATS = ("text", "png", "svg", "pdf")


def _flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{key} must be True or False, not {value!r}.")
    return bool(value)


def _one_of(choices: Sequence[int], described: str) -> Callable[[str, Any], int]:
    def check(key: str, value: Any) -> int:
        if not isinstance(value, numbers.Integral) or isinstance(value, bool):
            raise ArgumentTypeError(f"{key} must be a whole number, {described}, not {value!r}.")
        if value not in choices:
            raise ArgumentError(f"{key} must be {described}, not {value}.")
        return int(value)

    return check


def _folder(key: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, str | os.PathLike) else None
    if not isinstance(path, str) or "\0" in path:
        raise ArgumentTypeError(f"{key} must be a folder's path, not {value!r}.")
    return path


def _passes(key: str, value: Any) -> tuple[Callable[[str], str], ...]:
    """As in TVM, an entry may also be a pair of a phase and a function."""
    entries = value if isinstance(value, list | tuple) else [value]
    pairs = [entry if isinstance(entry, list | tuple) else (0, entry) for entry in entries]
    if not all(len(pair) == 2 and isinstance(pair[0], int) and callable(pair[1]) for pair in pairs):
        raise ArgumentTypeError(f"{key} must be a list of functions from source text to source text, not {value!r}.")
    return tuple(function for _, function in sorted(pairs, key=lambda pair: pair[0]))


def layout_formats(text: str) -> list[str]:
    words = [word.strip().lower() for word in text.split(",") if word.strip()]
    named = ["text" if word == "txt" else word for word in words] or ["text"]
    return list(dict.fromkeys(name for word in named for name in (LAYOUT_FORMATS if word == "all" else [word])))


def _formats(key: str, value: Any) -> str:
    wanted = f"{key} must be {', '.join(LAYOUT_FORMATS)}, all, or several with commas between them, not {value!r}."
    if not isinstance(value, str):
        raise ArgumentTypeError(wanted)
    if not set(layout_formats(value)) <= set(LAYOUT_FORMATS):
        raise ArgumentError(wanted)
    return value


class Scope(StrEnum):
    """What a key acts on."""

    SOURCES = "any source"
    OPERATIONS = "built-in operations"
    TILELANG = "TileLang kernels"


_ANY, _OPS, _TL = Scope


class PassConfigKey(StrEnum):
    """The key of a compile option, for a `PassContext`.

    Each member has a `default`, a `scope` that says what it acts on, and its effect as `__doc__`.
    """

    default: Any
    scope: Scope
    _check: Callable[[str, Any], Any]

    def __new__(
        cls, key: str, default: Any = None, scope: Scope = _ANY, effect: str = "", check: Callable[..., Any] = _flag
    ) -> Self:
        member = str.__new__(cls, key)
        member._value_ = key
        member.__doc__ = effect
        member.default = default
        member.scope = scope
        member._check = check
        return member

    TL_ENABLE_FAST_MATH = (
        "tl.enable_fast_math",
        False,
        _ANY,
        "Quicker, less exact maths. OpenCL then also assumes finite values",
    )
    TL_DISABLE_FAST_MATH = (
        "tl.disable_fast_math",
        True,
        _ANY,
        "Deprecated. An explicit True overrides the key above; False enables nothing",
    )
    TL_PTXAS_REGISTER_USAGE_LEVEL = (
        "tl.ptxas_register_usage_level",
        None,
        _ANY,
        "0 to 10: how freely CUDA's assembler trades registers for speed",
        _one_of(range(11), "from 0 to 10"),
    )
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = (
        "tl.enable_ptxas_verbose_output",
        False,
        _ANY,
        "NVIDIA's report of registers, spills and shared memory, in `kernel.log`",
    )
    TIR_ENABLE_DEBUG = "tir.enable_debug", False, _ANY, "Line information, for profilers and sanitizers"
    CUDA_KERNELS_OUTPUT_DIR = (
        "cuda.kernels_output_dir",
        "",
        _ANY,
        "A folder for each loaded kernel's final source, PTX and binary, on OpenCL too",
        _folder,
    )
    TIR_ADD_LOWER_PASS = (
        "tir.add_lower_pass",
        None,
        _ANY,
        "A list of functions from source text to source text, run before compiling",
        _passes,
    )
    TIR_NOALIAS = "tir.noalias", True, _ANY, "Whether the macro `spoc_restrict` means `restrict`"
    TL_CONFIG_INDEX_BITWIDTH = (
        "tl.config_index_bitwidth",
        32,
        _ANY,
        "32 or 64: the type `spoc_index`. Unset, operations widen it when a size needs it",
        _one_of((32, 64), "32 or 64"),
    )
    TL_DYNAMIC_ALIGNMENT = (
        "tl.dynamic_alignment",
        16,
        _OPS,
        "The alignment, in bytes, that a GPU's vector accesses require; below 16, portable kernels narrow them",
        _one_of([1 << power for power in range(9)], "a power of two from 1 to 256"),
    )
    TL_DISABLE_DYNAMIC_TAIL_SPLIT = (
        "tl.disable_dynamic_tail_split",
        False,
        _OPS,
        "One guarded loop instead of a body and a tail",
    )
    TL_DISABLE_SAFE_MEMORY_ACCESS = (
        "tl.disable_safe_memory_legalize",
        False,
        _OPS,
        "No bounds guards, and only tiles that divide the shape",
    )
    TIR_DISABLE_VECTORIZE = "tir.disable_vectorize", False, _OPS, "Vector width 1, and so no tensor cores"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256", False, _OPS, "A CPU's vectors have 128 bits at most"
    TIR_USE_ASYNC_COPY = "tir.use_async_copy", True, _OPS, "Allows asynchronous copies, of which TMA is one kind"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower", False, _OPS, "No candidates that use TMA"
    TL_DISABLE_WGMMA = "tl.disable_wgmma", False, _OPS, "No candidates that use WGMMA"
    TL_DISABLE_WARP_SPECIALIZED = (
        "tl.disable_warp_specialized",
        False,
        _OPS,
        "No candidates with producer and consumer warps",
    )
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect", False, _OPS, "Lane 0 leads, instead of an elected lane"
    TL_LAYOUT_VISUALIZATION_ENABLE = (
        "tl.layout_visualization_enable",
        False,
        _ANY,
        "Draws which thread owns which element of a kernel's tile",
    )
    TL_LAYOUT_VISUALIZATION_FORMATS = (
        "tl.layout_visualization_formats",
        "text",
        _ANY,
        "`text`, `png`, `svg`, `pdf`, `all`, or several with commas between them",
        _formats,
    )

    TL_SIMPLIFY = "tl.Simplify", True, _TL, "TileLang's simplification of expressions"
    TIR_SIMPLIFY = "tir.Simplify", True, _TL, "TVM's simplification of expressions"
    TL_FORCE_LET_INLINE = "tl.force_let_inline", False, _TL, "Writes every let binding out in place"
    TIR_DISABLE_CSE = "tir.disable_cse_tir", False, _TL, "Keeps common subexpressions apart"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = (
        "tir.enable_equiv_terms_in_cse_tir",
        True,
        _TL,
        "Also merges subexpressions that are only equivalent",
    )
    TIR_DISABLE_STORAGE_REWRITE = "tir.disable_storage_rewrite", False, _TL, "No reuse of buffers' storage"
    TL_STORAGE_REWRITE_DETECT_INPLACE = (
        "tl.storage_rewrite_detect_inplace",
        False,
        _TL,
        "Lets a result take its operand's storage",
    )
    TL_DISABLE_THREAD_STORAGE_SYNC = (
        "tl.disable_thread_storage_sync",
        False,
        _TL,
        "Inserts no barriers around shared memory",
    )
    TIR_MERGE_STATIC_SMEM = "tir.merge_static_smem", True, _TL, "Merges static arrays in shared memory"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = (
        "tl.enable_aggressive_shared_memory_merge",
        False,
        _TL,
        "Overlaps arrays in shared memory wherever their lives allow",
    )
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = (
        "tl.debug_merge_shared_memory_allocations",
        False,
        _TL,
        "Prints how shared memory was merged",
    )


_BY_STRING = {key.value: key for key in PassConfigKey}


def is_meant_as_key(name: Any) -> bool:
    """For a tuning parameter's name. A macro's has no dot."""
    return isinstance(name, str) and name.lower().startswith(("tl.", "tir.", "tirx.", "cuda."))


def checked_key(name: Any) -> PassConfigKey:
    if not isinstance(name, str):
        raise ArgumentTypeError(f"A compile option's key is a PassConfigKey or its string, not {name!r}.")
    if name not in _BY_STRING:
        spellings = {text.lower(): key for key in PassConfigKey for text in (key, key.name, key.partition(".")[2])}
        meant = spellings[str(nearest(name.strip(), spellings, cutoff=0))]
        raise ArgumentError(f"There is no compile option {name!r}. Did you mean {meant.value!r}?")
    return _BY_STRING[name]


def checked_value(key: PassConfigKey, value: Any) -> Any:
    return None if value is None and key.default is None else key._check(key.value, value)
