"""The documentation's `python` blocks run, a page at a time, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import glasstile

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def script_of(page):
    """The page with everything but its Python blanked, so that an error cites the page's own line numbers."""
    text, script = page.read_text("utf-8"), ""
    for block in FENCED.finditer(text):
        if block[1] == "python":
            script += "\n" * (text.count("\n", 0, block.start(2)) - script.count("\n")) + block[2]
    return script


@pytest.mark.parametrize("page", [page for page in PAGES if script_of(page)], ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page), "utf-8")
    paths = os.pathsep.join(map(str, (Path(glasstile.__file__).parents[1], ROOT, ROOT / "examples")))
    environment = os.environ | {"PYTHONPATH": paths}
    done = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", target.read_text("utf-8")), re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "examples" / "README.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_the_links_of_a_page_exist(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", page.read_text("utf-8")))
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)", prose)
    assert [link for link in links if not leads_somewhere(page, link)] == []


def indexed(pattern):
    """What matches in the first column of the index's tables."""
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE)
    return [name for row in rows for name in re.findall(pattern, row)]


def test_the_index_has_each_public_name_once_and_in_order():
    assert indexed(r"`gt\.(\w+)") == sorted(glasstile.__all__, key=str.lower)


def test_the_attributes_of_a_kernel_in_the_index_exist():
    names = indexed(r"`kernel\.(\w+)")
    assert names and [name for name in names if not hasattr(glasstile.JITKernel, name)] == []


def test_the_index_has_every_environment_variable():
    source = "".join(path.read_text("utf-8") for path in Path(glasstile.__file__).parent.rglob("*.py"))
    assert set(indexed(r"GLASSTILE_\w+")) == set(re.findall(r"\"(GLASSTILE_\w+)\"", source))


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT).as_posix()})" not in readme] == []
