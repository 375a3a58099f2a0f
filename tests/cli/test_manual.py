"""The generated files, and the commands that the help and the docs show."""

import os
import re
import select
import shlex
import subprocess
import sys
from pathlib import Path

import click
import pytest

from cachectl.cli.main import cli
from cachectl.cli.manual.files import generated_files
from cachectl.cli.manual.pages import CONFIG_KEYS, contexts
from cachectl.config import Config
from cachectl.sandbox.binaries import install
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMPLETIONS = {
    "cachectl stamp": "stampede-test",
    "cachectl explain expiry-c": "expiry-cliff",
    "cachectl checklist --gate tier": "tier-coherence",
    "cachectl stampede-test --scenario aval": "avalanche",
    "cachectl stampede-test --strategy null": "null-cache",
    "cachectl bloom build --error": "--error-rate",
}


def test_the_generated_files_are_current():
    committed = [*ROOT.glob("man/*/*"), *ROOT.glob("completions/*"), ROOT / "docs/rules.md"]
    found = {str(path.relative_to(ROOT)): path.read_text(encoding="utf-8") for path in committed}
    assert found == generated_files(), "run make generate"


def test_man_and_completion_print_them(cachectl):
    assert (
        cachectl("man", "bloom", "build").out
        == (ROOT / "man/man1/cachectl-bloom-build.1").read_text()
    )
    assert cachectl("man", "config").out == (ROOT / "man/man5/cachectl.toml.5").read_text()
    assert cachectl("completion", "zsh").out == (ROOT / "completions/_cachectl").read_text()
    assert "Did you mean 'audit'?" in cachectl("man", "adit").err


def test_the_config_pages_name_every_key():
    assert set(CONFIG_KEYS) == {"version", *Config.__dataclass_fields__}
    page = (ROOT / "docs/config.md").read_text()
    assert [key for key in CONFIG_KEYS if key not in page] == []


@pytest.mark.system
def test_the_man_pages_are_clean():
    lint = subprocess.run(
        ["mandoc", "-Tlint", *ROOT.glob("man/*/*")], capture_output=True, text=True
    )
    assert (lint.returncode, lint.stdout + lint.stderr) == (0, "")


def shown_commands():
    for ctx in contexts():
        assert ctx.command.examples, ctx.command_path
        yield from (line for _, line in ctx.command.examples)
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            yield from block.replace("\\\n", " ").splitlines()


def test_every_command_in_the_help_and_the_docs_parses():
    lines = [
        match[0]
        for line in shown_commands()
        if (match := re.search(r"(?:^|(?<=\| ))cachectl .*", line))
    ]
    assert len(lines) > 60
    for line in lines:
        words = shlex.split(re.split(r" [|>]", line)[0], comments=True)[1:]
        command, ctx = cli, None
        while isinstance(command, click.Group):
            ctx = click.Context(command, ctx)
            command = command.get_command(ctx, words.pop(0))
        command.make_context(command.name, words, ctx)


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            titles = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if linked.is_file() else []
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            if not linked.exists() or (anchor and anchor not in slugs):
                broken.append((page.name, target, anchor))
    assert broken == []


SHELLS = {
    "bash": (["--norc", "-i"], "source {}/cachectl.bash"),
    "zsh": (["-f", "-i"], "fpath+=({}); autoload compinit; compinit -u"),
}


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_in_a_real_shell(shell, tmp_path):
    start, script = SHELLS[shell]
    ours, theirs = os.openpty()
    env = {
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        "HOME": str(tmp_path),
        "TERM": "dumb",
    }
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with subprocess.Popen(
        [install(shell) / shell, *start], env=env, start_new_session=True, **streams
    ) as process:
        try:
            os.write(ours, f"{script.format(ROOT / 'completions')}; echo ready$?\n".encode())
            read_until(ours, "ready0")
            for typed, completed in COMPLETIONS.items():
                os.write(ours, f"{typed}\t".encode())
                read_until(ours, completed.removeprefix(typed.rpartition(" ")[2]))
                os.write(ours, b"\x15echo ready$?\n")  # Ctrl-U clears the line
                read_until(ours, "ready0")
        finally:
            process.kill()


def read_until(descriptor, text):
    seen = ""
    while text not in seen:
        assert select.select([descriptor], [], [], 30)[0], seen
        seen += os.read(descriptor, 10_000).decode(errors="replace")


def test_tab_completes_in_fish(tmp_path):
    env = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "HOME": str(tmp_path)}
    asks = "; ".join(f"complete -C '{typed}'" for typed in COMPLETIONS)
    command = [install("fish") / "fish", "-c", f"source {ROOT}/completions/cachectl.fish; {asks}"]
    lines = subprocess.run(command, env=env, capture_output=True, text=True).stdout.splitlines()
    assert [line.split("\t")[0] for line in lines] == list(COMPLETIONS.values())
