"""The README's and the manual's examples run, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture
def examples(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, python, examples, tmp_path):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    assert "Traceback" not in python("page.py").stderr


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "\nspoc " in "\n".join(["", *blocks(p, "sh")])], ids=lambda p: p.name
)
def test_commands(page, command, python, examples):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("pytest "):
            python("-m", "pytest", "-p", "spoc.pytest_plugin", *shlex.split(line)[1:])
        if line.startswith("spoc "):
            assert command(*shlex.split(line, comments=True)[1:]).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_stencil_example_names_a_winner_on_each_backend(python, examples):
    printed = python("examples/tune_stencil.py", 1).stdout
    assert printed.count("winner") == len(re.findall(r"^\w+:\d+ ", printed, re.M)) >= 1


def test_the_overlap_example_checks_its_result(python, examples):
    assert "one stream" in python("examples/overlap.py").stdout


def test_the_triton_example_names_a_winner(torch, python, examples):
    pytest.importorskip("triton", reason="needs Triton")
    assert "winner" in python("examples/tune_triton.py").stdout
