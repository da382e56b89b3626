"""The little that spoc reads from C source itself. Types are always left to the compiler."""

import re
from typing import NamedTuple

_COMMENT_OR_STRING = re.compile(r"""//(?:\\\n|[^\n])*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'""", re.S)
_KERNEL_KEYWORD = re.compile(r"\b(?:__global__|__kernel|kernel)\b")
_CALL = re.compile(r"(\w+)\s*\(|[;{}]")
_ATTRIBUTES = {"__attribute__", "__launch_bounds__", "__cluster_dims__", "__maxnreg__"}

Span = tuple[int, int]


class KernelDefinition(NamedTuple):
    """Where a kernel's parameters and body are in a source."""

    name: str
    parameters: list[Span]
    body_start: int
    """Just after the opening brace."""


def blank(text: str) -> str:
    """Spaces in place of the text, so that positions and line numbers stay."""
    return re.sub(r"[^\n]", " ", text)


def mask(source: str) -> str:
    """The source with comments and the insides of strings blanked."""

    def hide(match: re.Match[str]) -> str:
        text = match[0]
        return blank(text) if text[0] == "/" else text[0] + blank(text[1:-1]) + text[-1]

    return _COMMENT_OR_STRING.sub(hide, source)


def split_list(masked: str, opening: int) -> list[Span]:
    """The comma-separated parts inside the bracket at `opening`; none if it never closes."""
    parts = []
    depth = 0
    start = opening + 1
    for match in re.compile(r"[()\[\]{},]").finditer(masked, opening):
        depth += (match[0] in "([{") - (match[0] in ")]}")
        if depth == 0 or (depth == 1 and match[0] == ","):
            parts.append((start, match.start()))
            start = match.end()
        if depth == 0:
            return parts
    return []


def find_kernels(masked: str) -> list[KernelDefinition]:
    """The kernels that are written out. One that a macro generates is not found."""
    found = []
    for keyword in _KERNEL_KEYWORD.finditer(masked):
        position = keyword.end()
        while (call := _CALL.search(masked, position)) and call[1]:
            parts = split_list(masked, call.end() - 1)
            if not parts:
                break
            position = parts[-1][1] + 1
            if call[1] not in _ATTRIBUTES and (body := re.compile(r"\s*\{").match(masked, position)):
                named = [part for part in parts if masked[slice(*part)].strip() not in ("", "void")]
                found.append(KernelDefinition(call[1], named, body.end()))
                break
    return found


def parameter_name(declaration: str) -> str:
    words = re.findall(r"[A-Za-z_]\w*", re.sub(r"\[.*\]|=.*", "", declaration, flags=re.S))
    return words[-1] if len(words) > 1 else ""


def parameter_names(source: str, kernel_name: str) -> list[str]:
    """The names of the parameters that take arguments; none unless the kernel is written out exactly once."""
    masked = mask(source)
    plain_name = kernel_name.partition("<")[0].rpartition(":")[2]
    written = [kernel for kernel in find_kernels(masked) if kernel.name == plain_name]
    declarations = [masked[start:stop] for start, stop in written[0].parameters] if len(written) == 1 else []
    return [parameter_name(text) for text in declarations if not re.search(r"\b(__)?local\b.*\*", text, re.S)]
