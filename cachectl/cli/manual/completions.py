"""Completion scripts. They ask cachectl itself, so they know its rules, gates and scenarios."""

from click.shell_completion import BashComplete, FishComplete, ShellComplete, ZshComplete

from cachectl.cli.main import cli

FILE_NAMES = {"bash": "cachectl.bash", "zsh": "_cachectl", "fish": "cachectl.fish"}
_SHELLS = {"bash": BashComplete, "zsh": ZshComplete, "fish": FishComplete}


def script(shell: str) -> str:
    completion = _SHELLS[shell](cli, {}, "cachectl", "_CACHECTL_COMPLETE")
    # The base method: bash's own would first run this machine's bash to check its version.
    source = ShellComplete.source(completion)
    # click's test holds only on the first call of an autoloaded file, so the second Tab is lost.
    return source.replace("$zsh_eval_context[-1] == loadautofunc", "$funcstack[1] == _cachectl")
