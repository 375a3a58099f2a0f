"""A cached function as the truth. It is run past every cache, and nothing is stored."""

import asyncio
import contextlib
import contextvars
import inspect
import sys
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from cachectl.client.decorator import Recipe
from cachectl.client.reads.loads import BYPASS
from cachectl.client.values.codec import JsonCodec
from cachectl.client.values.forms import NoRow
from cachectl.client.values.pickles import PickleCodec
from cachectl.client.values.records import field_names
from cachectl.errors import CannotFinish, UsageError
from cachectl.keynames.masking import mask
from cachectl.protocol.address import RedisAddress
from cachectl.protocol.entries import NOT_FOUND, Entry
from cachectl.servers.application import TooSlow, alarm, import_cached
from cachectl.stale.equality import folded
from cachectl.stale.judgement import Judgement
from cachectl.stale.stored import Stored
from cachectl.units import format_duration
from cachectl.values import UNREADABLE, Members, Opaque, from_json, read

_MOST_FAILURES_IN_A_ROW = 20


class FunctionTruth:
    changes_by_itself = True

    def __init__(self, spec: str, ignored: Collection[str], timeout_s: float) -> None:
        function = import_cached(spec)
        self._recipe: Recipe = function.cachectl_recipe
        self.template, self._spec = _as_text(self._recipe.prefix) + self._recipe.template.text, spec
        if missing := self._recipe.template.not_in_keys():
            raise UsageError(
                f"--app: {spec} cannot be called from a key alone, which does not hold '{missing}'",
                "Check it with --key and --query.",
            )
        # Its file may also be what the application runs, and the module's name is in its stamp.
        name = self._recipe.name.replace(f"{function.__module__}.", "__main__.")
        self._as_a_script = replace(self._recipe, name=name)
        self._ignored, self._timeout_s = set(map(folded, ignored)), timeout_s
        self._loop = asyncio.Runner()  # one for all calls, as the application's pools expect
        self._failures = 0

    @property
    def address(self) -> RedisAddress:
        return self._recipe.address

    def close(self) -> None:
        self._loop.close()

    def judge(self, stored: Mapping[bytes, Stored]) -> dict[bytes, Judgement]:
        return {key: self._judge(key, each.entry) for key, each in stored.items()}

    def _judge(self, key: bytes, entry: Entry | None) -> Judgement:
        arguments = self._recipe.template.arguments_in(
            key.decode(errors="replace").removeprefix(self._recipe.prefix)
        )
        if entry is None or arguments is None:
            return Judgement(unknown="the function did not store it")
        form, as_a_script = (
            r.spec((), arguments, "").form for r in (self._recipe, self._as_a_script)
        )
        if not (form.accepts(entry) or as_a_script.accepts(entry)):
            return Judgement(
                unknown="another function stored it, or an earlier version of this one"
            )
        try:
            value = self._call(arguments)
            kind, payload, *_ = form.content(value)
        except TooSlow:
            took = format_duration(self._timeout_s)
            raise CannotFinish(
                f"--app: a call of {self._spec} took over {took} (--query-timeout)"
            ) from None
        except Exception as error:  # its text can quote values
            self._failures += 1
            if self._failures >= _MOST_FAILURES_IN_A_ROW:
                raise CannotFinish(
                    f"--app: {self._spec} keeps raising {type(error).__name__}"
                ) from None
            return Judgement(unknown=f"the function raised {type(error).__name__}")
        self._failures = 0
        if NOT_FOUND in (kind, entry.kind):
            return Judgement(
                None if kind == entry.kind else "row-gone" if kind == NOT_FOUND else "row-exists"
            )
        if isinstance(form.codec, PickleCodec):
            return self._judge_pickles(entry.payload, payload)
        cached, now = from_json(entry.payload), from_json(payload)
        if UNREADABLE in (cached, now):  # it may be a pickle, and equal ones can differ in bytes
            return Judgement(unknown=None if payload == entry.payload else "its codec is not JSON")
        if cached != now and isinstance(form.codec, JsonCodec):
            with contextlib.suppress(Exception):
                cached, now = (_plain(form.decode(each)) for each in (entry.payload, payload))
        return self._compare(cached, now)

    def _judge_pickles(self, cached: bytes, now: bytes) -> Judgement:
        """Equal values can differ in their bytes, and a row's own `==` looks only at its id."""
        if cached == now:
            return Judgement(None)
        unread: list[Opaque] = []
        judgement = self._compare(*(_comparable(read(raw).data, unread) for raw in (cached, now)))
        if unread and not judgement.stale:
            return Judgement(unknown=f"it holds {unread[0].what}")
        return judgement

    def _compare(self, cached: Any, now: Any) -> Judgement:
        if not (isinstance(cached, dict) and isinstance(now, dict)):
            cached, now = {"(value)": cached}, {"(value)": now}
        pairs = {
            name: (self._kept(cached.get(name)), self._kept(now.get(name)))
            for name in {**now, **cached}
            if folded(name) not in self._ignored
        }
        # A dict's keys can be users' text.
        shown = {name: mask(name.encode(errors="replace")) for name in pairs}
        differing = {shown[name]: pair for name, pair in pairs.items() if pair[0] != pair[1]}
        return Judgement("differs" if differing else None, None, list(shown.values()), differing)

    def _kept(self, value: Any) -> Any:
        if self._ignored and isinstance(value, dict):
            return {
                n: self._kept(each) for n, each in value.items() if folded(n) not in self._ignored
            }
        return list(map(self._kept, value)) if self._ignored and isinstance(value, list) else value

    def _call(self, arguments: Mapping[str, Any]) -> Any:
        token = BYPASS.set(True)
        try:
            with alarm(self._timeout_s), contextlib.redirect_stdout(sys.stderr):
                value = self._recipe.function(**arguments)
                if inspect.iscoroutine(value):
                    value = self._loop.run(value, context=contextvars.copy_context())
                return value
        except self._recipe.not_found as error:
            return NoRow(error)
        finally:
            BYPASS.reset(token)


def _comparable(data: Any, unread: list[Opaque]) -> Any:
    """With each set in one order. What could not be read is added to `unread`."""
    if isinstance(data, Opaque):
        unread.append(data)
    elif isinstance(data, dict):
        return {name: _comparable(each, unread) for name, each in data.items()}
    elif isinstance(data, list):
        items = [_comparable(each, unread) for each in data]
        return sorted(items, key=repr) if isinstance(data, Members) else items
    return data


def _as_text(prefix: str) -> str:
    """As a template spells it."""
    return prefix.replace("{", "{{").replace("}", "}}")


def _plain(value: Any) -> Any:
    """Objects as dicts. Sets stay, since their order in JSON differs from process to process."""
    if names := field_names(value.__class__):
        return {name: _plain(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
