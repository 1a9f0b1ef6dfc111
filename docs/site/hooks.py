"""MkDocs hooks that bring the files outside docs/ into the site.

Pages link to each other and to the examples by their paths in the repository, so that they can be
read as Markdown. Each such file gets a page of the site, and the links are changed to match.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
TOP_PAGES = {
    "index.md": ROOT / "README.md",
    "CHANGELOG.md": ROOT / "CHANGELOG.md",
    "CONTRIBUTING.md": ROOT / "CONTRIBUTING.md",
}
LINK_TARGET = re.compile(r"(?<=\]\()(?!https?:)[^)#\s]+")


def name_in_site(path: Path) -> str:
    if path.is_relative_to(DOCS):
        return str(path.relative_to(DOCS))
    names = {source: name for name, source in TOP_PAGES.items()}
    return names.get(path, f"source/{path.relative_to(ROOT)}".removesuffix(".md") + ".md")


def linked_outside_docs() -> set[Path]:
    found, pages = set(TOP_PAGES.values()), [*TOP_PAGES.values(), *DOCS.rglob("*.md")]
    for page in pages:
        for target in LINK_TARGET.findall(page.read_text()):
            path = (page.parent / target).resolve()
            if path.is_file() and not path.is_relative_to(DOCS) and path not in found:
                found.add(path)
                if path.suffix == ".md":
                    pages.append(path)
    return found


def listing(path: Path) -> str:
    language = "python" if path.suffix == ".py" else "sh"
    return f"# {path.relative_to(ROOT)}\n\n````{language}\n{path.read_text()}````\n"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in sorted(linked_outside_docs()):
        text = {"abs_src_path": str(path)} if path.suffix == ".md" else {"content": listing(path)}
        files.append(File.generated(config, name_in_site(path), **text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.abs_src_path is None:  # a listing
        return markdown
    folder, folder_in_site = Path(page.file.abs_src_path).parent, Path(page.file.src_uri).parent

    def relink(target: re.Match[str]) -> str:
        return os.path.relpath(name_in_site((folder / target[0]).resolve()), folder_in_site)

    return LINK_TARGET.sub(relink, markdown)
