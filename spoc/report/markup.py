"""Pieces of HTML. Text goes in only through `text`, so it stays text."""

import html
from collections.abc import Collection, Iterable, Sequence

from spoc.text import printable


def text(value: object) -> str:
    # A notebook would read what lies between two dollars as a formula, unless an element parts them.
    return html.escape(printable(value)).replace("$", "<span>$</span>")


def element(tag: str, value: object, kind: str = "") -> str:
    return f'<{tag} class="{kind}">{text(value)}</{tag}>' if kind else f"<{tag}>{text(value)}</{tag}>"


def section(title: str, *parts: str) -> str:
    """Nothing, if there is nothing to put in it."""
    return f"<section>{element('h2', title)}{''.join(parts)}</section>" if any(parts) else ""


def notes(lines: Iterable[str]) -> str:
    return "".join(element("p", line, "note") for line in lines)


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), colours: Sequence[str] = ()) -> str:
    """The first row is the header. With `colours`, each row's last cell gets a key to the plots."""
    if len(rows) < 2:
        return ""
    lines = []
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        cells = list(map(text, row))
        if number and colours:
            cells[-1] = f'<i style="background:{colours[number - 1]}"></i>{cells[-1]}'
        kinds = ["number" if at in right else "long" if at == len(row) - 1 else "word" for at in range(len(row))]
        lines.append("".join(f'<{tag} class="{kind}">{cell}</{tag}>' for kind, cell in zip(kinds, cells, strict=True)))
    return f'<div class="scroll"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'
