import re
import subprocess
import sys
import zipfile
from collections import Counter

from cachectl import __version__
from tests.support import ROOT


def test_the_wheel_is_whole_and_runs_outside_the_checkout(tmp_path, server):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        names = wheel.namelist()
    sources = (path for path in (ROOT / "cachectl").rglob("*.*") if path.suffix != ".pyc")
    assert {str(path.relative_to(ROOT)) for path in sources} <= set(names)
    shared = {name.partition(".data/data/share/")[2] for name in names}
    assert shared >= {str(path.relative_to(ROOT)) for path in ROOT.glob("man/*/*")}
    assert shared >= {"zsh/site-functions/_cachectl", "bash-completion/completions/cachectl"}

    def run(*words):
        start = "import cachectl.cli.main as m; assert '/site/' in m.__file__; m.main()"
        command = [sys.executable, "-c", start, *words]
        return subprocess.run(command, cwd=tmp_path / "site", capture_output=True, text=True).stdout

    server.client().set("a:1", 1, ex=9000)
    assert run("--version") == f"cachectl {__version__}\n"
    assert "Changed 1 of 1 key" in run("rejitter", "a:*", "--window", "1h", "-y", "-u", server.url)


def test_no_two_classes_share_a_name():
    sources = (path.read_text() for path in (ROOT / "cachectl").rglob("*.py"))
    names = Counter(name for text in sources for name in re.findall(r"(?m)^class ([A-Z]\w*)", text))
    assert [name for name, count in names.items() if count > 1] == []
