"""Finds server programs on this machine, or installs conda-forge's into a cache folder."""

import asyncio
import fcntl
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import platformdirs

from cachectl.errors import CannotFinish

# Each names a conda-forge package, such as "valkey-server" or "postgresql=14", to use instead.
REDIS_CHOICE = "CACHECTL_SANDBOX_REDIS"
POSTGRES_CHOICE = "CACHECTL_SANDBOX_POSTGRES"


def redis_program(name: str = "redis-server") -> Path:
    """`redis-server`, `redis-cli` or `redis-benchmark`, or Valkey's program of the same job."""
    server = _redis_server(os.environ.get(REDIS_CHOICE))
    return server.with_name(server.name.replace("server", name.removeprefix("redis-")))


def dump_reader(*, valkey: bool) -> Path:
    """A server that can show keys past their deadline. Neither loads the other's newest format."""
    name, least = ("valkey-server", (9, 0)) if valkey else ("redis-server", (8, 8))
    found = shutil.which(name)
    if (
        found
        and _version(Path(found)) >= least
        and (valkey or "valkey" not in os.path.realpath(found))
    ):
        return Path(found)
    return install(name) / name


def postgres_program(name: str) -> Path:
    return _postgres_folder(os.environ.get(POSTGRES_CHOICE)) / name


def openssl_program() -> Path:
    return Path(shutil.which("openssl") or install("openssl") / "openssl")


@cache
def _redis_server(choice: str | None) -> Path:
    if not choice:
        for found in filter(None, map(shutil.which, ("redis-server", "valkey-server"))):
            if _version(Path(found)) >= (6, 2):
                return Path(found)
    return install(choice or "redis-server") / "redis-server"


@cache
def _postgres_folder(choice: str | None) -> Path:
    if not choice:
        on_path = [Path(found).resolve() for found in [shutil.which("postgres")] if found]
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), reverse=True)
        for program in on_path + debian:
            # Root runs Postgres as another user, who must be able to reach it.
            reachable = os.geteuid() != 0 or all(
                folder.stat().st_mode & 0o001 for folder in program.parents
            )
            if reachable and _version(program) >= (14,):
                return program.parent
    return install(choice or "postgresql")


def _version(program: Path) -> tuple[int, ...]:
    output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout
    match = re.search(r"(\d+)\.(\d+)", output)
    return tuple(map(int, match.groups())) if match else ()


def cache_folder() -> Path:
    # Root's home is closed to the user that runs Postgres, so root uses the system's cache.
    if os.geteuid() == 0:
        return platformdirs.site_cache_path("cachectl")
    return platformdirs.user_cache_path("cachectl")


def install(spec: str) -> Path:
    """The `bin` folder of a conda-forge package, which is downloaded the first time."""
    prefix = cache_folder() / re.sub(r"[^\w.]+", "-", spec)
    finished = prefix / ".complete"
    if not finished.exists():
        umask = os.umask(0o022)
        try:
            prefix.parent.mkdir(parents=True, exist_ok=True)
            with (prefix.parent / ".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not finished.exists():
                    shutil.rmtree(prefix, ignore_errors=True)
                    asyncio.run(_download(spec, prefix))
                    finished.touch()
        except OSError as error:
            raise CannotFinish(f"cannot install {spec} in {prefix}: {error.strerror}") from error
        finally:
            os.umask(umask)
    return prefix / "bin"


async def _download(spec: str, prefix: Path) -> None:
    try:
        import rattler
    except ImportError:
        raise CannotFinish(
            f"{spec} is not installed",
            "Install it, or install cachectl with its 'demo' extra, which downloads it.",
        ) from None
    downloads = prefix.parent / "downloads"
    try:
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=downloads, show_progress=False)
    except Exception as error:  # rattler's exceptions share no base class
        raise CannotFinish(
            f"cannot download {spec} from conda-forge: {error}",
            "Check the network, or install it with the system's package manager.",
        ) from error
