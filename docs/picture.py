"""Draws the README's picture from a real audit of the demo's shop. Run: make picture"""

import io
import os
import subprocess
import sys
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

from cachectl.demo import faults
from cachectl.sandbox import Sandbox

with Sandbox() as sandbox:
    server = sandbox.redis(*faults.SETTINGS)
    faults.fill(server.client())
    env = {"PATH": os.defpath, "REDIS_URL": server.url, "FORCE_COLOR": "1", "COLUMNS": "88"}
    command = [sys.executable, "-m", "cachectl", "audit"]
    output = subprocess.check_output(command, env=env, cwd=server.folder, encoding="utf-8")

paragraphs = output.split("\n\n")
shown = [*paragraphs[:4], "...", next(each for each in paragraphs if "Expiry forecast" in each)]
console = Console(file=io.StringIO(), record=True, width=88)
console.print(Text.from_ansi("$ cachectl audit\n" + "\n\n".join(shown)))
# Without rich's web fonts, so that the file fetches nothing.
start, end = CONSOLE_SVG_FORMAT.index("@font-face"), CONSOLE_SVG_FORMAT.index(".{unique_id}-matrix")
template = CONSOLE_SVG_FORMAT[:start] + CONSOLE_SVG_FORMAT[end:]
console.save_svg(str(Path(__file__).with_name("audit.svg")), title="", code_format=template)
