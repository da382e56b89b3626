"""Which thread owns which element of a tile, worked out from the macros that the kernel itself indexes with.

Each of BLOCK threads (or THREADS, if there is no BLOCK) owns OWNED elements. Thread t's element i lies in row
OWNED_ROW(t, i) and column OWNED_COLUMN(t, i).
"""

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spoc.compiler.syntax import mask, split_list
from spoc.errors import ArgumentError

NOBODY = -1
_MAX_ELEMENTS = 1 << 22
_DEFINITION = re.compile(
    r"^(?:[ \t]*#[ \t]*ifndef[ \t]+(\w+)\s*?\n)?[ \t]*#[ \t]*define[ \t]+(\w+)(?:\(([^)]*)\))?(.*)$", re.M
)
_NAME = re.compile(r"\b[A-Za-z_]\w*")
# Indices are never negative, so C's division is Python's.
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
}


def has_layout(text: str) -> bool:
    return all(re.search(rf"#\s*define\s+{name}\b", text) for name in ("OWNED", "OWNED_ROW", "OWNED_COLUMN"))


def _unreadable(problem: str) -> ArgumentError:
    return ArgumentError(f"Cannot draw the layout: {problem}. Its macros may use only whole numbers and arithmetic.")


class _Macros:
    """A small C preprocessor for a source's macros. It substitutes text, so brackets matter as they do in C."""

    def __init__(self, text: str) -> None:
        self.found: dict[str, set[tuple[str, str]]] = {}
        for guard, name, parameters, body in _DEFINITION.findall(mask(text).replace("\\\n", " ")):
            if guard != name or name not in self.found:
                self.found.setdefault(name, set()).add((parameters, body.strip()))

    def value(self, text: str, **known: Any) -> Any:
        expanded = re.sub(r"\b(0x[\da-fA-F]+|\d+)[uUlL]+\b", r"\1", self._expand(text, known.keys()))
        return _evaluate(ast.parse(expanded.strip(), mode="eval").body, known)

    def _expand(self, text: str, known: Collection[str]) -> str:
        name = next((name for name in _NAME.finditer(text) if name[0] not in known), None)
        if name is None:
            return text
        if len(self.found.get(name[0], ())) != 1:
            raise _unreadable(f"{name[0]} must be defined as a macro, in one way")
        ((parameters, body),) = self.found[name[0]]
        end = name.end()
        if parameters:
            spans = split_list(text, text.index("(", end))
            args = dict(zip(_NAME.findall(parameters), (text[start:stop] for start, stop in spans), strict=True))
            body, end = _NAME.sub(lambda word: args.get(word[0], word[0]), body), text.index(")", spans[-1][1]) + 1
        return f"{text[: name.start()]} {self._expand(body, known)} {self._expand(text[end:], known)}"


def _evaluate(node: ast.expr, known: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(value=int() as number):
            return np.int64(number)
        case ast.Name(id=name):
            return known[name]
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left, known), _evaluate(right, known))
    raise _unreadable(f"{ast.unparse(node)!r} is not understood")


def owners_in(text: str) -> NDArray[np.int64]:
    """The thread for each element of the tile, or NOBODY. `text` has the kernel's macros in front."""
    macros = _Macros(text)
    try:
        with np.errstate(all="raise"):
            count = int(macros.value("BLOCK" if "BLOCK" in macros.found else "THREADS"))
            owned = int(macros.value("OWNED"))
            if not (count > 0 and 0 < count * owned <= _MAX_ELEMENTS):
                raise _unreadable(f"{count} threads own {owned} elements each")
            threads, elements = np.indices((count, owned))
            rows, columns = (
                macros.value(f"{name}(spoc_t, spoc_i)", spoc_t=threads, spoc_i=elements) + 0 * threads
                for name in ("OWNED_ROW", "OWNED_COLUMN")
            )
    except ArgumentError:
        raise
    except (SyntaxError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
        raise _unreadable(getattr(error, "text", None) or str(error)) from None
    shape = int(rows.max()) + 1, int(columns.max()) + 1
    if min(rows.min(), columns.min()) < 0 or shape[0] * shape[1] > 4 * _MAX_ELEMENTS:
        raise _unreadable(
            f"rows run from {rows.min()} to {rows.max()}, and columns from {columns.min()} to {columns.max()}"
        )
    owners = np.full(shape, NOBODY, np.int64)
    owners[rows, columns] = threads
    return owners
