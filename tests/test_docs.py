"""The manual's links, anchors and source paths lead somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/phalanx"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "recipes/README.md"])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """GitHub names a heading in lower case, without punctuation, and with a hyphen for each space."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_and_anchors_exist(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


@each_page
def test_named_paths_and_benchmarks_exist(page):
    text = page.read_text()
    folders = "src|tests|scripts|benchmarks|examples|docs"
    paths = re.findall(rf"(?<![\w/.-])((?:{folders})/[\w./-]*\w)", text)
    missing = [path for path in paths if not (ROOT / path).exists()]
    # Other paths with a folder are relative to the package.
    modules = re.findall(rf"`(?!(?:{folders})/)(\w+/[\w/]*(?:\.py|/))`", text)
    missing += [path for path in modules if not (SOURCE / path).exists()]
    for module in re.findall(r"python -m (benchmarks[\w.]*\w)", text):
        path = ROOT / module.replace(".", "/")
        if not (path.with_suffix(".py").exists() or (path / "__main__.py").exists()):
            missing.append(module)
    assert not missing


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_the_reading_path_is_under_4000_lines():
    section = (ROOT / "docs/architecture.md").read_text().split("## Reading path")[1].split("\n## ")[0]
    files = re.findall(r"`([\w/]+\.py)`", section)
    assert "train/loop.py" in files
    assert sum(len((SOURCE / file).read_text().splitlines()) for file in files) < 4000
