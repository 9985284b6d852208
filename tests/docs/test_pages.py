"""The manual's links, in the repository and in the site, and the lists that it must keep whole."""

import importlib
import re
import subprocess
import sys
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest

from resilient_infer import Reason

from .manual import FENCE, PAGES, ROOT

pytestmark = pytest.mark.once


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors_in_markdown(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_in_markdown(page):
    return re.findall(r"\]\(([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))


def broken(pages, links_in, anchors_in):
    """Links to other hosts are not followed."""
    for page in pages:
        for link in links_in(page):
            if not (parts := urlsplit(link)).scheme:
                target = (page.parent / unquote(parts.path)).resolve() if parts.path else page
                if not target.exists() or (parts.fragment and unquote(parts.fragment) not in anchors_in(target)):
                    yield f"{page.name}: {link}"


class Html(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.links, self.anchors = set(), set()
        self.feed(page.read_text())

    def handle_starttag(self, tag, attributes):
        self.links.update(value for name, value in attributes if name in ("href", "src"))
        self.anchors.update(value for name, value in attributes if name == "id")


def test_no_link_is_broken_in_the_repository():
    assert list(broken(PAGES, links_in_markdown, anchors_in_markdown)) == []


def test_a_broken_link_or_anchor_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "# A's top\n[1](a.md#as-top) [2](#as-top) [3](b.md) [4](a.md#end) [5\n5](#x)"
    )
    assert list(broken([page], links_in_markdown, anchors_in_markdown)) == ["a.md: b.md", "a.md: a.md#end", "a.md: #x"]


def test_the_site_builds_with_no_broken_link_and_has_every_public_name(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    # The page for a 404 has absolute links, since it can be shown at any path.
    site = {page.resolve(): Html(page) for page in tmp_path.rglob("*.html") if page.name != "404.html"}
    assert list(broken(site, lambda page: site[page].links, lambda page: site[page].anchors)) == []

    modules = [f"resilient_infer{name}" for name in ("", ".events", ".openai", ".testing")]
    public = {f"{module}.{name}" for module in modules for name in importlib.import_module(module).__all__}
    assert public - site[tmp_path.resolve() / "api.html"].anchors == set()


def test_the_readme_links_to_every_page():
    linked = {ROOT / urlsplit(link).path for link in links_in_markdown(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_troubleshooting_says_what_to_do_for_every_reason():
    table = (ROOT / "docs" / "troubleshooting.md").read_text().partition("\n## Reasons\n")[2]
    rows = re.findall(r"^\| `(\w+)` \| [^|]+ \| [^|]+ \|$", table, re.MULTILINE)
    assert sorted(rows) == sorted(reason.name for reason in Reason)
