import os
import re
import subprocess
from html.parser import HTMLParser

import pytest

from tests.support import fill, numbered

HOSTILE = [
    "<script>document.title='ran'</script>",
    '"><img src=x onerror=alert()>',
    "</pre></td><h1>",
]
OURS = (
    "html head body meta title style main h1 h2 h3 p section span ul li pre div table tbody tr th "
    "td dl dt dd figure figcaption svg text path rect"
)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def report(server, cachectl):
    fill(server.client(), HOSTILE, "v" * 20_000)
    fill(server.client(), numbered("a:%d", 900), ex=600)

    def make(*command):
        return cachectl(*command, "-u", server.url, "--format", "html").out

    return make


def assert_names_stay_text(page):
    assert set(page.tags) <= set(OURS.split())
    assert page.tags.count("h1") == 1
    assert "<script>document.title='ran'</script>" in page.text


@pytest.mark.parametrize("command", ["audit", "checklist"])
def test_one_file_with_charts(report, command):
    source = report(command)
    assert_names_stay_text(Page(source))
    assert "Memory by family" in source
    assert '<rect class="alarming"' in source
    assert not re.search(r"https?://|url\(|@import", source)


def test_stampede_charts(report):
    page = Page(
        report("stampede-test", "--scenario", "cold", "--strategy", "full", "--processes", 1)
    )
    assert "rect" in page.tags
    assert "Latency percentiles in cold" in page.text


@pytest.mark.system
def test_names_stay_text_in_a_real_browser(report, tmp_path):
    # Without the policy, so that the escaping alone is on trial.
    source = re.sub("<meta http-equiv.*?>", "", report("audit"))
    (tmp_path / "audit.html").write_text(source)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run(
        [*command, (tmp_path / "audit.html").as_uri()], capture_output=True, text=True
    )
    assert_names_stay_text(Page(dom.stdout))
    assert "<title>ran" not in dom.stdout
