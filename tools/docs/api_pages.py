"""The reference's pages for the Python API, as Markdown that mkdocstrings fills in from the docstrings."""

import enum
import importlib
import json
import re
from collections.abc import Iterator

import griffe
from public_names import Member, PublicName, fixtures, public_members, public_names


class ApiPages:
    def __init__(self, package: griffe.Module) -> None:
        self._names, self._fixtures = public_names(package), fixtures(package)
        self._modules = {name.module.path: name.module for name in self._names}
        self._public_paths = {name.definition.path for name in self._names}
        for name in self._names:
            if name.definition.is_class:
                _take_enum_docstrings(name)
        for _, member in self._documented():
            _tidy(member.final_target if isinstance(member, griffe.Alias) else member)

    def without_docstring(self) -> list[str]:
        return [path for path, member in self._documented() if not _is_described(member)]

    def module_pages(self) -> dict[str, str]:
        """By the module's path."""
        return {path: self._module_page(module) for path, module in sorted(self._modules.items())}

    def fixtures_page(self) -> str:
        intro = "Installing spoc adds these to pytest. [Regression checks](../regressions.md) shows them in use."
        entries = (
            f"## {fixture.name}\n\n{_directive(fixture.path, show_root_heading=False, show_root_toc_entry=False)}"
            for fixture in self._fixtures
        )
        return "\n\n".join(["# pytest fixtures", intro, *entries])

    def _documented(self) -> Iterator[tuple[str, Member]]:
        yield from self._modules.items()
        for name in filter(_is_at_home, self._names):
            yield name.path, name.definition
            for member_name, member in public_members(name.definition, self._public_paths).items():
                yield f"{name.path}.{member_name}", member
        yield from ((fixture.name, fixture) for fixture in self._fixtures)

    def _module_page(self, module: griffe.Module) -> str:
        names = [name for name in self._names if name.module is module]
        parts = [f"# {module.path}", module.docstring.value if module.docstring else ""]
        parts.append(", ".join(map(_link, names)))
        if not all(name.path == name.home for name in names):
            parts.append("A name that also has a shorter path is described under that path.")
        return "\n\n".join([*parts, *(self._entry(name) for name in names if _is_at_home(name))])

    def _entry(self, name: PublicName) -> str:
        # Under a key of its own, since the name itself may belong to a package, as `matmul` does.
        key, definition = f"public-{name.name}", name.definition
        name.module.members[key] = griffe.Alias(name.name, definition, parent=name.module)
        bases = definition.resolved_bases if isinstance(definition, griffe.Class) else []
        return _directive(
            f"{name.module.path}.{key}",
            members=list(public_members(definition, self._public_paths)),
            inherited_members=True,
            show_bases=all(base.path in self._public_paths for base in bases),
        )


def _is_at_home(name: PublicName) -> bool:
    return name.path == name.home and not name.definition.is_module


def _link(name: PublicName) -> str:
    return f"[`{name.name}`]({name.home}.md)" if name.definition.is_module else f"[`{name.name}`][{name.home}]"


def _is_described(member: Member) -> bool:
    """A class's docstring can describe its fields, or an enum's its members, by naming them in backticks."""
    if member.docstring:
        return True
    owner = member.parent
    is_field = member.is_attribute and owner.is_class and "property" not in member.labels
    return bool(is_field and owner.docstring and f"`{member.name}`" in owner.docstring.value)


def _take_enum_docstrings(name: PublicName) -> None:
    """An enum can give each member a `__doc__` as it is made, which reading the source does not show."""
    value = getattr(importlib.import_module(name.module.path), name.name)
    for member in value if issubclass(value, enum.Enum) else ():
        if text := vars(member).get("__doc__"):
            attribute = name.definition[member.name]
            attribute.docstring, attribute.value = griffe.Docstring(text, parent=attribute), repr(member.value)


def _directive(path: str, **options: object) -> str:
    return f"::: {path}\n    options: {json.dumps(options)}"


def _tidy(definition: griffe.Object) -> None:
    """Links the pages that a docstring names, and hides values that only show how an attribute is set."""
    if definition.docstring:
        definition.docstring.value = re.sub(
            r"(?<!\[)docs/([\w-]+\.md)", r"[docs/\1](../\1)", definition.docstring.value
        )
    if isinstance(definition, griffe.Attribute):
        value = definition.value
        if isinstance(value, griffe.ExprCall):  # as attrs.field(default=0, repr=False)
            value = next((given.value for given in value.arguments if getattr(given, "name", "") == "default"), None)
        definition.value = None if definition.labels == {"instance-attribute"} else value
