"""The README's and the manual's examples run, their links lead somewhere, and the site holds the whole reference."""

import importlib.util
import inspect
import re
import shlex
import shutil

import pytest
import typer.main

from spoc.cli.app import app
from tests.support import ROOT

pytestmark = pytest.mark.untimed

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What a page says of its examples' results, as code that runs after them.
CLAIMS = {
    "tutorial.md": """
assert all((trial.status == "wrong_result") == (trial.params["ROWS"] == 12) for trial in result.trials), result
assert fast.params_for(on_c, on_a, on_b, n) == result.best.params
assert shipped.get_statistics().trials_run == 0
"""
}
PUBLIC_MODULES = [
    "spoc",
    "spoc.abilities",
    "spoc.bench",
    "spoc.cli",
    "spoc.compat",
    "spoc.compiler",
    "spoc.memory",
    "spoc.ops",
    "spoc.profiling",
    "spoc.protocol",
    "spoc.recording",
    "spoc.report",
    "spoc.testing",
    "spoc.triton",
    "spoc.tuning",
    "spoc.tuning.formats",
]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.fixture
def examples(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")


@pytest.fixture
def turn(page, request):
    if re.search(r"\bexplain\b", "".join(blocks(page, "python") + blocks(page, "sh"))):
        request.getfixturevalue("counters_alone")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, turn, python, examples, tmp_path):
    script = "\n".join([*blocks(page, "python"), CLAIMS.get(page.name, "")])
    if script.startswith("import torch") and not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    # Or torch.compile spends many seconds on finding out which vectors the C++ compiler has.
    assert "Traceback" not in python("page.py", env={"TORCHINDUCTOR_VEC_ISA_OK": "1"}).stderr


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "\nspoc " in "\n".join(["", *blocks(p, "sh")])], ids=lambda p: p.name
)
def test_commands(page, turn, command, python, examples):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("pytest "):
            python("-m", "pytest", "-p", "spoc.pytest_plugin", *shlex.split(line)[1:])
        if line.startswith("spoc "):
            assert command(*shlex.split(line, comments=True)[1:]).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)  # kernel[grid](x) is none
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture
def build_site(python, tmp_path):
    """Builds into the scratch folder's `site`, in a process that cannot load a backend."""
    for module in ("mkdocs", "mkdocstrings_handlers.python"):
        pytest.importorskip(module, reason="needs the docs extra")

    def build(root, *options):
        code = f"""
            import sys
            from mkdocs.__main__ import cli
            sys.path.insert(0, {str(root)!r})
            sys.modules.update(spoc_cuda=None, spoc_opencl=None)
            cli()
        """
        arguments = ["build", "--config-file", root / "mkdocs.yml", "--site-dir", tmp_path / "site", *options]
        return python("-", *arguments, code=code, check="--strict" not in options)

    return build


def command_anchors(command, anchor="spoc"):
    yield anchor
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_anchors(inner, f"{anchor}-{name}")


def test_the_site_has_every_public_name_and_command_and_needs_no_network(build_site, tmp_path):
    build_site(ROOT)
    pages = {path: path.read_text(encoding="utf-8") for path in (tmp_path / "site").rglob("*.html")}
    reference = {path.stem: text for path, text in pages.items() if path.parent.name == "reference"}
    headings = [anchor for text in reference.values() for anchor in re.findall(r'<h\d id="([^"]+)"', text)]

    paths_of = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            assert re.search(rf"<a [^>]*><code>{name}</code></a>", reference[module.__name__]), name
            value = getattr(module, name)
            if not inspect.ismodule(value):
                paths_of.setdefault((name, id(value)), (value, []))[1].append(f"{module.__name__}.{name}")
    for value, paths in paths_of.values():
        shortest = min(paths, key=len)
        assert [heading for heading in headings if heading in paths] == [shortest]
        members = vars(value) if inspect.isclass(value) else ()
        assert {f"{shortest}.{member}" for member in members if not member.startswith("_")} <= set(headings)
    assert {*command_anchors(typer.main.get_command(app)), "spoc_device", "spoc_bench"} <= set(headings)

    assert "make demo" in re.sub(r"<[^>]*>", "", pages[tmp_path / "site" / "index.html"])
    for path, text in pages.items():
        assert not re.search(r'<(script|link|img)\b[^>]*="(https?:)?//', text), path.name


def test_a_missing_docstring_or_a_broken_link_fails_the_build(build_site, tmp_path):
    root = shutil.copytree(ROOT / "docs", tmp_path / "copy" / "docs").parent
    for folder in ("spoc", "tools"):
        shutil.copytree(ROOT / folder, root / folder)
    shutil.copy(ROOT / "mkdocs.yml", root)
    (root / "README.md").write_text("# spoc\n\n[a](examples/absent.py) [b](docs/tuning.md#absent)\n")
    (root / "spoc" / "novel.py").write_text('"""New."""\n\n__all__ = ["bare"]\n\n\ndef bare(): ...\n')

    done = build_site(root, "--strict")
    warnings = "\n".join(line for line in done.stderr.splitlines() if line.startswith("WARNING"))
    assert done.returncode == 1
    for culprit in ("spoc.novel.bare", "examples/absent.py", "tuning.md#absent"):
        assert culprit in warnings


def test_the_stencil_example_names_a_winner_on_each_backend(python, examples):
    printed = python("examples/tune_stencil.py", 1).stdout
    assert printed.count("winner") == len(re.findall(r"^\w+:\d+ ", printed, re.M)) >= 1


def test_the_overlap_example_checks_its_result(python, examples):
    assert "one stream" in python("examples/overlap.py").stdout


def test_the_triton_example_names_a_winner(torch, python, examples):
    pytest.importorskip("triton", reason="needs Triton")
    assert "winner" in python("examples/tune_triton.py").stdout
