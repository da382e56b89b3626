"""MkDocs hooks that add the pages which are not in docs/: the README, linked files and the reference."""

import logging
from pathlib import Path

from api_pages import ApiPages
from command_page import command_page, commands
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from pygments.formatters import HtmlFormatter
from repository_links import listing, page_for, relink

_log = logging.getLogger("mkdocs.hooks.spoc")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    _add_manual(files, config)
    _add_reference(files, config)
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    _put(files, config, "style.css", HtmlFormatter().get_style_defs(".highlight") + "\n" + style)
    config.extra_css.append("style.css")
    return files


def _put(files: Files, config: MkDocsConfig, path: str, text: str, *, in_nav: bool = True) -> None:
    if earlier := files.get_file_from_path(path):
        files.remove(earlier)
    inclusion = InclusionLevel.INCLUDED if in_nav else InclusionLevel.NOT_IN_NAV
    files.append(File.generated(config, path, content=text, inclusion=inclusion))


def _add_manual(files: Files, config: MkDocsConfig) -> None:
    root, linked = Path(config.config_file_path).parent, set()
    for path in ["README.md", *(f"docs/{file.src_uri}" for file in files.documentation_pages())]:
        text, targets = relink(root, path)
        _put(files, config, page_for(path), text)
        linked |= targets
    for path in sorted(linked):
        if not files.get_file_from_path(page_for(path)):
            _put(files, config, page_for(path), listing(root, path), in_nav=False)


def _add_reference(files: Files, config: MkDocsConfig) -> None:
    handler = config.plugins["mkdocstrings"].get_handler("python")
    api = ApiPages(handler.collect("spoc", handler.get_options({})))
    for name in api.without_docstring() + [found.command_path for found in commands() if not found.command.help]:
        _log.warning("%s is public, and has no docstring.", name)  # which fails a strict build

    pages = {"Commands": command_page(), **api.module_pages(), "pytest fixtures": api.fixtures_page()}
    paths = {title: f"reference/{title.lower().replace(' ', '-')}.md" for title in pages}
    for title, text in pages.items():
        _put(files, config, paths[title], text)
    overview = files.get_file_from_path("reference.md")
    overview.content_string += "\n" + "".join(f"- [{title}]({path})\n" for title, path in paths.items())
    config.nav.append({"Reference": [{"Contents": "reference.md"}, *({title: paths[title]} for title in pages)]})
