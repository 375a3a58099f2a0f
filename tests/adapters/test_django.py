"""Django can be configured once in a process, so each group of checks runs in its own."""

import json
import subprocess
import sys

import pytest

from tests.grants import limited_url
from tests.support import ROOT


@pytest.mark.parametrize(
    ("checks", "kind"),
    [
        ("the_api", "standalone"),
        ("the_api", "cluster"),
        ("the_api", "with the listed grants"),
        ("the_page", "standalone"),
        ("views_and_sessions", "standalone"),
        ("the_options_of_djangos_own", "standalone"),
        ("a_login_outlasts_stalls_and_refusals", "standalone"),
        ("everyday_values", "standalone"),
        ("an_outage", "standalone"),
    ],
)
def test_django(shop, sandbox, checks, kind):
    url = sandbox.cluster(shards=2).url if kind == "cluster" else shop.url
    if kind == "with the listed grants":
        url = limited_url(server := sandbox.redis(), "the Django backend")
        server.client().execute_command("ACL", "SETUSER", "few", "~*")
    words = [
        sys.executable,
        "-m",
        "tests.adapters.django_site",
        checks,
        url,
        json.dumps(shop.address),
    ]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
