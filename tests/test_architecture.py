"""The rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from collections import defaultdict

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.untimed

SOURCES = {
    path.relative_to(ROOT): ast.parse(path.read_text(encoding="utf-8"))
    for folder in ("spoc", "backends")
    for path in sorted((ROOT / folder).rglob("*.py"))
    if not path.name.startswith("test_")
}


def unit_of(path):
    """What may share private attributes: a package, or inside tuning a single file."""
    return path if path.parts[1] == "tuning" else path.parts[:2]


def is_own(attribute):
    return isinstance(attribute.value, ast.Name) and attribute.value.id in ("self", "cls")


def private_attributes_used_from_outside():
    owners, users = defaultdict(set), defaultdict(set)
    for path, tree in SOURCES.items():
        for node in ast.walk(tree) if path.parts[0] == "spoc" else ():
            if isinstance(node, ast.ClassDef):
                for member in node.body:
                    name = getattr(member, "name", None) or getattr(getattr(member, "target", None), "id", None)
                    owners[name].add(unit_of(path))
            elif isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr):
                (owners if is_own(node) else users)[node.attr].add(unit_of(path))
    # An attribute that no class here has is another library's, such as a named tuple's _replace.
    return {name for name, units in users.items() if owners[name] and units - owners[name]}


def test_only_the_listed_private_attributes_are_used_from_other_packages():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.partition("## Private attributes")[2].partition("\n## ")[0]
    assert private_attributes_used_from_outside() == set(re.findall(r"`(_[a-z]\w*)`", table))


def test_every_class_says_what_it_is():
    undocumented = [
        f"{path}: {node.name}"
        for path, tree in SOURCES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and not ast.get_docstring(node)
    ]
    assert undocumented == []
