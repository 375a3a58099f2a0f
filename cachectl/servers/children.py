"""Starts a helper process that learns of its parent's death, however that comes."""

import socket
import subprocess
import sys
from pathlib import Path


def spawn_child(
    module: str, channel: socket.socket, *arguments: str, quiet: bool = False
) -> subprocess.Popen[bytes]:
    """Runs `module.main()` with the descriptor of `channel` as its first argument.

    Its input is a pipe that closes when we end. A session of its own keeps Ctrl-C, Ctrl-Z and
    signals to our group from reaching it.
    """
    # It must find this very package, and nothing in the user's working folder.
    start = (
        f"import sys; sys.path.append({str(Path(__file__).parents[2])!r}); "
        f"from {module} import main; main()"
    )
    return subprocess.Popen(
        [sys.executable, "-P", "-c", start, str(channel.fileno()), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL if quiet else None,
        pass_fds=[channel.fileno()],
        start_new_session=True,
    )
