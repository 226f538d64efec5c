"""Reports as Chromium shows them, opened from a file."""

import json
import re
import shutil
import subprocess
from html import unescape

import pandas as pd
import pytest

from visitant.report.pages.page import Callout, render_page

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-sandbox --dump-dom"
)
# Headless windows have a minimum width, so the page itself is set to a phone's.
PROBE = """<script>onload = () => {
  const all = selector => [...document.querySelectorAll(selector)];
  all("details").forEach(element => element.open = true);
  document.documentElement.style.width = "360px";
  const top = heading => heading.getBoundingClientRect().top;
  document.title = JSON.stringify({
    sections: all("h2").filter(h => h.offsetHeight).sort((a, b) => top(a) - top(b))
      .map(h => h.textContent),
    contents: all("nav a").map(link => document.querySelector(link.hash).textContent),
    images: all("img").map(image => image.naturalWidth > 0),
    overflow: document.body.scrollWidth - document.body.clientWidth,
    external: [
      ...all("[src], [href]").map(tag => tag.getAttribute("src") ?? tag.getAttribute("href"))
        .filter(url => !/^(data:|#)/.test(url)),
      ...all("style").flatMap(style => style.textContent.match(/url\\(|@import/g) ?? []),
    ],
    scripts: all("script").length - 1,
  });
}</script>"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


@pytest.fixture
def inspect_page(tmp_path):
    def run_probe(html):
        page = tmp_path / "report.html"
        page.write_text(html.replace("</body>", f"{PROBE}</body>"), encoding="utf-8")
        command = [CHROMIUM, *FLAGS.split(), f"--user-data-dir={tmp_path / 'user'}", page.as_uri()]
        dom = subprocess.run(command, capture_output=True, check=True, timeout=180).stdout.decode()
        return json.loads(unescape(re.search("<title>(.*?)</title>", dom)[1]))

    return run_probe


def test_a_report_is_ordered_complete_responsive_and_self_contained(report, inspect_page):
    properties = inspect_page(report)
    assert properties["sections"][:2] == ["Findings", "Uncertainty"]
    assert [name for name in properties["sections"] if name != "What was read"][-1] == "Checks"
    assert properties["contents"] == properties["sections"]
    assert properties["images"] and all(properties["images"])
    assert (properties["overflow"], properties["external"], properties["scripts"]) == (0, [], 0)


def test_long_labels_and_wide_tables_do_not_overflow_a_360px_viewport(inspect_page):
    label = "campaign_" * 20
    blocks = [label, [label], Callout(label), pd.DataFrame([range(40)])]
    assert inspect_page(render_page(label, label, {label: blocks}))["overflow"] == 0


def test_the_probe_detects_missing_images_and_overflow(inspect_page):
    invalid_html = '<img src="missing.png"><div style="width: 500px">wide</div></body>'
    properties = inspect_page(render_page("", "", {}).replace("</body>", invalid_html))
    assert (properties["images"], properties["external"]) == ([False], ["missing.png"])
    assert properties["overflow"] > 0
