"""A suite's cells, as people type them and spreadsheets rewrite them."""

import re
import reprlib
import unicodedata
from collections.abc import Mapping

from spoc.errors import ArgumentError
from spoc.text import suggestion

_SHORT_DTYPES = {"half": "float16", "single": "float32", "double": "float64", "bf16": "bfloat16"}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' ])\d{3}(\1\d{3})*")


def tidy(cell: str) -> str:
    visible = "".join(c for c in unicodedata.normalize("NFKC", cell) if unicodedata.category(c) != "Cf")
    return " ".join(visible.split()).lstrip("=").strip("\"'‘’“” ").lower()


def bare(word: str) -> str:
    """A word in lower case without separators, so that `Layer Norm`, `layer_norm` and `LayerNorm` are equal."""
    return re.sub(r"[\W_]", "", word.lower())


def read_operation(cell: str, operations: Mapping[str, str]) -> str:
    for spelling, operation in operations.items():
        if bare(spelling) == bare(cell):
            return operation
    problem = f"There is no operation {reprlib.repr(cell)}." if cell else "The operation is missing."
    raise ArgumentError(f"{problem} {suggestion(cell, list(dict.fromkeys(operations.values())))}")


def read_dtype(cell: str) -> str:
    name = re.sub(r"^(torch|numpy|np)\.|[ _-]", "", cell)
    if name == "float":
        raise ArgumentError("'float' has 32 bits in C and 64 in NumPy. Write float32 or float64.")
    return _SHORT_DTYPES.get(name) or re.sub(r"^fp?(?=(16|32|64)$)", "float", name)


def read_size(text: str) -> int:
    """Reads one size. Sizes are whole numbers, so the marks in `1,024` and `1.024` both separate thousands."""
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ArgumentError(f"{text!r} could be {text[:-4]} or {text[:-4]}000. Write it with digits alone.")
    if scientific := re.fullmatch(r"([1-9])[.,]?(\d*)e\+?(\d\d?)", text):
        first, rest, power = scientific[1], scientific[2], int(scientific[3])
        if len(rest) < power:
            raise ArgumentError(f"{text!r} may have been rounded. Write all of its digits.")
        text = text if rest[power:].strip("0") else first + rest[:power]
    digits = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else re.sub(r"[.,]0+$", "", text.removeprefix("+"))
    if not re.fullmatch(r"0|[1-9][0-9]{0,17}", digits):
        raise ArgumentError(f"{reprlib.repr(text)} is not a size. Give whole numbers, as in 1024x512.")
    return int(digits)


def read_shape(cell: str) -> tuple[int, ...]:
    text = cell.strip("()[] ")
    if not text:
        raise ArgumentError("The shape is missing. Give one such as 1024x512.")
    if re.search(r"[x×*]", text):
        return tuple(read_size(part.strip()) for part in re.split(r"[x×*]", text))
    if text == cell and _GROUPED.fullmatch(text) and re.fullmatch(r"\d+([, ][1-9]\d\d)+", text):
        apart, together = re.sub(r"\D", "x", text), re.sub(r"\D", "", text)
        if " " not in text:  # "1,128" may be a spreadsheet's 1128, or a person's 1x128
            raise ArgumentError(f"{text!r} could be {apart} or {together}. Write one of those.")
    elif text == cell and (_GROUPED.fullmatch(text) or re.fullmatch(r"\d+[.,]0+", text)):
        return (read_size(text),)
    return tuple(map(read_size, re.split(r" ?[,;] ?| ", text.rstrip(","))))
