"""The names, files and links in the manual exist."""

import inspect
import re
from operator import attrgetter
from pathlib import Path

import visitant as vt

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
API_ROW = r"^\| `vt\.([\w.]+)(?:\((.*?)\))?` \| (.*) \|$"


def list_api_rows():
    return re.findall(API_ROW, (DOCS / "api.md").read_text("utf-8"), re.MULTILINE)


def test_the_api_page_lists_each_public_name_once():
    public = []
    for name in vt.__all__:
        members = getattr(getattr(vt, name), "__all__", None)
        public += [f"{name}.{member}" for member in members] if members else [name]
    assert sorted(name for name, _, _ in list_api_rows()) == sorted(public)


def test_the_api_page_shows_real_options_and_attributes():
    for name, options, text in list_api_rows():
        value = attrgetter(name)(vt)
        if options:
            parameters = set(inspect.signature(value).parameters)
            assert set(re.findall(r"\w+", options)) <= parameters, name
        if inspect.isclass(value):
            attributes = {*dir(value), *getattr(value, "__dataclass_fields__", ())}
            assert set(re.findall(r"`([a-z_]+)(?:\(\w*\))?`", text)) <= attributes, name


def test_the_architecture_page_names_real_files():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (DOCS / "architecture.md").read_text("utf-8"))
    assert len(paths) > 20
    assert [p for p in paths if not ((ROOT / p).exists() or (ROOT / "visitant" / p).exists())] == []


def test_links_lead_to_files():
    pages = [ROOT / "README.md", *DOCS.glob("*.md"), *ROOT.glob("notebooks/*.ipynb")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+\.\w+)[#)]", page.read_text("utf-8"))
    ]
    assert links and [link for link in links if not link.exists()] == []
