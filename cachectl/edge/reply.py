"""One response's headers, and what a shared cache may do with it (RFC 9111, 5861 and 9213)."""

import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

Directives = Mapping[str, int | str | None]
SECONDS = ("max-age", "s-maxage", "stale-while-revalidate", "stale-if-error")
_PARSED = re.compile(rb"(?i)(cdn-)?cache-control|cache-status|vary|age|date|expires|last-modified")
_BY_DEFAULT = (200, 203, 204, 206, 300, 301, 308, 404, 405, 410, 414, 501)
_GUESSED_SHARE = 0.1  # of the time since it last changed
_LONGEST_S = 2**31


class Reply:
    def __init__(self, status: int, headers: Sequence[tuple[bytes, bytes]]) -> None:
        from httplint import HttpResponseLinter  # slow to load, and a config names these rules

        self.status = status
        self._headers = [(n.decode("latin-1").lower(), v.decode("latin-1")) for n, v in headers]
        linter = HttpResponseLinter()
        linter.process_response_topline(b"1.1", b"%d" % status, b"")
        # Proxies such as nginx find directives between semicolons too.
        linter.process_headers(
            [
                (name, value.replace(b";", b",") if name.lower() == b"cache-control" else value)
                for name, value in headers
                if _PARSED.fullmatch(name)
            ]
        )
        self.parsed: Mapping[str, Any] = linter.headers.parsed
        self.vary: list[str] = list(dict.fromkeys(self.parsed.get("vary") or ()))
        # A CDN that finds its own header ignores Cache-Control and Expires.
        for_cdns = self.parsed.get("cdn-cache-control")
        self.header_name = "CDN-Cache-Control" if for_cdns else "Cache-Control"
        self._given: list[tuple[str, Any]] = [
            (name, None if value is True else value)
            for name, value in (
                [(name, value) for name, (value, _) in for_cdns.items() if value is not False]
                if for_cdns
                else self.parsed.get("cache-control") or ()
            )
            if name not in SECONDS or (type(value) is int and value >= 0)
        ]
        # Of two, the first counts; but `private` outweighs `private="Set-Cookie"`.
        self.directives: Directives = dict(reversed(self._given)) | {
            name: None for name, value in self._given if value is None
        }

    def views(self) -> list["Reply"]:
        """As a CDN reads it, and as a proxy does that knows only Cache-Control."""
        return [self] if self.header_name == "Cache-Control" else [self, self.by("Cache-Control")]

    def by(self, header: str) -> "Reply":
        """As a cache reads it that takes its directives from this header alone."""
        unread = {"cache-control", "cdn-cache-control"}
        if header != "Cache-Control":
            unread.add("expires")
        return self._replaced(unread, [("cache-control", self.get(header.lower()))])

    def after(self, fix: Iterable[str]) -> "Reply":
        """With each `Name: value` in place of the header of that name."""
        lines = (line.partition(": ") for line in fix if not line.startswith("#"))
        added = [(name.lower(), value) for name, _, value in lines]
        return self._replaced({name for name, _ in added}, added)

    def _replaced(self, dropped: Collection[str], added: list[tuple[str, str]]) -> "Reply":
        pairs = [*(pair for pair in self._headers if pair[0] not in dropped), *added]
        raw = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in pairs if value]
        return Reply(self.status, raw)

    def all(self, name: str) -> list[str]:
        return [value for each, value in self._headers if each == name]

    def get(self, name: str) -> str:
        return ", ".join(self.all(name))

    def says(self, directive: str) -> bool:
        """Of the whole response, and not only of some of its headers."""
        return self.directives.get(directive, "") is None

    def seconds(self, directive: str) -> int:
        value = self.directives.get(directive)
        return min(value, _LONGEST_S) if isinstance(value, int) else 0

    def shortest(self, directive: str) -> int:
        return min(
            (v for name, v in self._given if name == directive and type(v) is int), default=0
        )

    def withholds(self, header: str) -> bool:
        named = (str(self.directives.get(each)).lower() for each in ("private", "no-cache"))
        return any(header in re.split(r"[\s,]+", each) for each in named)

    @property
    def has_validator(self) -> bool:
        return bool(self.get("etag") or self.parsed.get("last-modified"))

    @property
    def encoding(self) -> str:
        return self.get("content-encoding").lower().removeprefix("identity")

    @cached_property
    def lifetime(self) -> tuple[int, Literal["s-maxage", "max-age", "expires", "guess", "none"]]:
        """The seconds for which it is fresh, and where they come from."""
        now_s = self.parsed.get("date") or int(time.time())
        if "s-maxage" in self.directives:
            return self.seconds("s-maxage"), "s-maxage"
        if "max-age" in self.directives or "max-age" in self.unreadable:
            return self.seconds("max-age"), "max-age"
        if self.get("expires") and self.header_name == "Cache-Control":
            return max((self.parsed.get("expires") or 0) - now_s, 0), "expires"
        if changed_s := self.parsed.get("last-modified"):
            return max(int((now_s - changed_s) * _GUESSED_SHARE), 0), "guess"
        return 0, "none"

    @property
    def has_lifetime(self) -> bool:
        return self.lifetime[1] not in ("guess", "none")

    @property
    def why_not_stored(self) -> str | None:
        if forbidding := next(filter(self.says, ("no-store", "private")), None):
            return f"it says {forbidding}"
        if not (self.has_lifetime or self.says("public") or self.status in _BY_DEFAULT):
            return f"its status is {self.status}, and it gives no lifetime"
        return None

    @property
    def _needs_the_origin(self) -> bool:
        return bool(self.why_not_stored) or self.says("no-cache") or "*" in self.vary

    @property
    def fresh_s(self) -> int:
        return 0 if self._needs_the_origin else self.lifetime[0]

    @property
    def is_cacheable(self) -> bool:
        """Whether a shared cache may store it, and could use the copy, if only after asking."""
        usable = self.fresh_s or self.has_validator or self.stale_s
        return bool(usable) and not self.why_not_stored and "*" not in self.vary

    @property
    def stale_s(self) -> dict[str, int]:
        """For how long after its lifetime a copy may be served, by directive."""
        if any(map(self.says, ("no-cache", "must-revalidate", "proxy-revalidate"))):
            return {}
        if "s-maxage" in self.directives:  # it implies proxy-revalidate: RFC 9111, 5.2.2.10
            return {}
        return {name: self.seconds(name) for name in SECONDS[2:] if self.seconds(name)}

    @property
    def may_be_served_unasked(self) -> bool:
        """Also if it has no lifetime, since a cache may then guess one."""
        if self._needs_the_origin:
            return False
        return bool(self.fresh_s or self.stale_s or not self.has_lifetime)

    @cached_property
    def unreadable(self) -> list[str]:
        text = self.get(self.header_name.lower()).lower()
        return [name for name in SECONDS if name in text and name not in self.directives]

    def contradictions(self) -> Iterator[str]:
        says, timed = self.says, [name for name in SECONDS if self.seconds(name)]
        given = {*timed, *filter(says, ("public", "immutable"))}
        against = {
            "no-store": ("public", "immutable", *SECONDS),
            "private": ("public", "s-maxage"),
            "no-cache": ("immutable", *SECONDS[:3]),
            "must-revalidate": SECONDS[2:],
            "proxy-revalidate": SECONDS[2:],
        }
        for strict, others in against.items():
            if says(strict) and (lost := [name for name in others if name in given]):
                yield f"{strict} overrides {' and '.join(lost)}"
        for name in SECONDS:
            if len({value for each, value in self._given if each == name}) > 1:
                yield f"{name} has two values"
        if self.header_name == "Cache-Control" and ";" in self.get("cache-control"):
            yield "a semicolon stands where a comma must"
        yield from (f"{name} is not a whole number of seconds" for name in self.unreadable)

    def header(self, add: Directives | None = None, drop: Collection[str] = ()) -> str:
        """Its own directives with these changes, as a line to paste."""
        kept = {n: self.directives[n] for n, _ in self._given if re.fullmatch(r"[\w-]+", n)}
        words = [
            name + ("" if value is None else f"={value}" if type(value) is int else f'="{value}"')
            for name, value in (kept | dict(add or {})).items()
            if name not in drop or name in (add or {})
        ]
        return f"{self.header_name}: {', '.join(words)}"

    def vary_header(self, add: Sequence[str] = (), drop: Collection[str] = ()) -> str:
        names = [name.title() for name in dict.fromkeys([*self.vary, *add]) if name not in drop]
        if "*" in names:  # Varnish and nginx obey it only where it stands alone
            return "Vary: *"
        return f"Vary: {', '.join(names or ['Accept-Encoding'])}"
