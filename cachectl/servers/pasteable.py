"""Command lines that reach the same server as this run. They never hold a password."""

from dataclasses import dataclass
from itertools import takewhile
from urllib.parse import urlencode

from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.protocol.providers import Provider
from cachectl.text import shell

_BLOOM_ON_POSTGRES = (("bloom", "build"), ("bloom", "verify"))


@dataclass(frozen=True)
class Pasteable:
    address: RedisAddress
    typed: bool = True  # otherwise the environment gives the address again
    config_path: str | None = None
    dsn: str | None = None  # if it was typed
    reach_typed: bool = False  # --provider or --map
    provider: Provider | None = None  # as it was recognised

    def cachectl(self, *words: str, operand: str | None = None) -> str:
        """`operand` is a pattern, which goes after `--` if it could be taken for an option."""
        key = "--tls-key" if words[0] in ("stale", "warm") else "--key"  # theirs is a template
        options = ["-u", self._url(), *self._tls(key)] if self.typed else []
        if self.typed or self.reach_typed:
            options += self._reach()
        if self.config_path:
            options += ["--config", self.config_path]
        if self.dsn and (
            words[0] in ("follow", "stale", "discover") or words[:2] in _BLOOM_ON_POSTGRES
        ):
            options += ["--dsn", self.dsn]
        if operand is not None and operand.startswith("-"):
            return shell("cachectl", *words, *options, "--", operand)
        operands = [] if operand is None else [operand]
        return shell("cachectl", words[0], *operands, *words[1:], *options)

    def redis_cli(self, node: Endpoint, *words: str) -> str:
        """Or, for a command that the provider refuses, a comment that says so."""
        if self.provider and self.provider.refuses(" ".join(words)):
            command = " ".join(takewhile(str.isupper, words[:2]))
            return f"# {self.provider.name} has no {command}: use its console, or ask its support."
        node = self.address.route(node)
        where = ["-h", node.host, "-p", str(node.port)] if node.port else ["-s", node.host]
        where = where[2:] if node.host == "127.0.0.1" else where
        if self.address.db:
            where += ["-n", str(self.address.db)]
        if self.address.username:
            where += ["--user", self.address.username]
        if self.address.tls:
            where += ["--tls", *self._tls()]
        return shell("redis-cli", *where, *words)

    def _reach(self) -> list[str]:
        address = self.address
        words = ["--provider", address.provider_id] if address.provider_id else []
        for announced, tunnel in address.tunnels:
            words += ["--map", f"{announced}={tunnel}"]
        return words

    def _url(self) -> str:
        """With the options that have no flag, and that it cannot connect without."""
        tls, options = self.address.tls, {"sentinel_username": self.address.sentinel_username}
        if tls:
            options |= {
                "ssl_ca_path": tls.capath,
                "ssl_check_hostname": "" if tls.check_hostname else "false",
            }
        query = urlencode({name: value for name, value in options.items() if value})
        return f"{self.address}?{query}" if query else str(self.address)

    def _tls(self, key: str = "--key") -> list[str]:
        tls = self.address.tls
        if not tls:
            return []
        files = {"--cacert": tls.cacert, "--cert": tls.cert, key: tls.key, "--sni": tls.sni}
        words = [word for flag, value in files.items() if value for word in (flag, value)]
        return words + (["--insecure"] if tls.insecure else [])
