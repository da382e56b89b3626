"""Makes links that work on a git host work in the site, which holds only docs/.

The README becomes the front page, and each linked file outside docs/ becomes a page that shows it.
"""

import posixpath
import re
from pathlib import Path

# Code comes first, so that what only looks like a link in it is left alone.
_CODE_OR_LINK = re.compile(r"^```.*?^```|`[^`\n]*`|\]\((?![a-z]+:)(?P<path>[^)#\s]+)", re.S | re.M)


def page_for(path: str) -> str:
    """Where a file of the repository is in the site."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"files/{path.replace('/', '-').lstrip('.')}.md"


def relink(root: Path, path: str) -> tuple[str, set[str]]:
    """A Markdown file with its links as the site needs them, and the paths that it links to.

    A link to nothing stays as it is, for MkDocs to report.
    """
    targets = set()

    def replace(match: re.Match[str]) -> str:
        if not match["path"]:
            return match[0]
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), match["path"]))
        if target.startswith(("../", "/")) or not (root / target).exists():
            return match[0]
        targets.add(target)
        return "](" + posixpath.relpath(page_for(target), posixpath.dirname(page_for(path)) or ".")

    return _CODE_OR_LINK.sub(replace, (root / path).read_text(encoding="utf-8")), targets


def listing(root: Path, path: str) -> str:
    """A page that shows a file's text, or the names in a folder."""
    source = root / path
    if source.is_dir():
        text = "\n".join(sorted(entry.name for entry in source.iterdir() if entry.name != "__pycache__"))
    else:
        text = source.read_text(encoding="utf-8").rstrip()
    return f"# `{path}`\n\n````{source.suffix.lstrip('.') or 'text'}\n{text}\n````\n"
