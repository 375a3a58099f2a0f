"""The parts of the `cached` decorator that do not depend on threads or asyncio."""

import builtins
import functools
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, Protocol, Self, TypeVar, overload

from cachectl.client.guard.bloom_guard import BloomGuard, GuardedId
from cachectl.client.keys.arguments import unmarked
from cachectl.client.keys.authors import Authors
from cachectl.client.keys.given import Key
from cachectl.client.keys.identity import Identity
from cachectl.client.keys.templates import KeyTemplate
from cachectl.client.reads.request import Request, Spec
from cachectl.client.values.annotations import evaluate_for, signature_of
from cachectl.client.values.forms import Form, Forms, digest
from cachectl.errors import CacheUsageError, NoKey, did_you_mean
from cachectl.protocol.address import RedisAddress
from cachectl.protocol.entries import ANY_AUTHOR
from cachectl.protocol.names import tag_key

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
Done_co = TypeVar("Done_co", bool, Awaitable[bool], covariant=True)


class CachedFunction(Protocol[P, R_co, Done_co]):
    """`key` and `invalidate` take the function's arguments; ignored ones may be left out."""

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def uncached(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def key(self, *args: Any, **kwargs: Any) -> str: ...
    def invalidate(self, *args: Any, **kwargs: Any) -> Done_co: ...

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> "CachedFunction[..., R_co, Done_co]": ...


@dataclass(eq=False)
class Recipe:
    """How one decorated function's calls become keys, and its stored values results."""

    function: Callable[..., Any]
    template: KeyTemplate
    name: str
    type: Any
    forms: Forms
    not_found: tuple[builtins.type[Exception], ...]
    guard: BloomGuard | None
    ttl_s: float
    timeout_s: float
    background: bool
    tags: Sequence[str]
    address: RedisAddress
    authors: Authors
    prefix: str  # of its cache when it was decorated, for `cachectl stale`

    def __post_init__(self) -> None:
        self._named_tags = self.template.tagger(self.tags)
        self._identity = Identity(self.name, self.template, self.authors)
        self._forms_by_detail: dict[str, Form] = {}
        self.is_plain = not (self.tags or self.template.is_method or self.template.takes_objects)
        self.has_context = bool(self.template.context)
        if self.guard is not None:
            _check_guard(self.guard, self.template.paths)
        # The key of a filter's copy, the id's place among the arguments, and their number.
        self.plain_id: tuple[str, int, int] | None = None
        if self.guard and self.guard.local and not self.not_found:
            place = self.template.place_of(self.guard.by or self.template.paths)
            self.plain_id = place and (self.guard.copy_key, *place)

    @functools.cached_property
    def form(self) -> Form:
        form = self.forms.of_call(self.function, self.type, ())
        return form.by(self._author(""), self.not_found)

    def with_context(self, kwargs: Mapping[str, Any], *, may_give: bool = False) -> dict[str, Any]:
        """The keyword arguments for the template. Only `key` and `invalidate` may give a field."""
        named = dict(kwargs)
        for name, current in self.template.context.items():
            if name not in named:
                try:
                    named[name] = current()
                except Exception as error:  # as outside a request, where the function may cope
                    raise NoKey(f"'{name}' in context= raised {type(error).__name__}") from error
            elif not may_give:
                raise TypeError(f"'{name}' comes from context=, and is no argument of the function")
        return named

    def form_and_tags(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], prefix: str
    ) -> tuple[Form, tuple[str, ...]]:
        """Refuses a call whose key does not say enough."""
        tags = self._named_tags(args, kwargs, prefix) if self.tags else ()
        # Another process can have seen only another class or table, and so refused nothing.
        detail = self._identity.class_of(args)
        if self.template.has_objects(args, kwargs):
            detail += self._identity.checked_tables(args, kwargs)
            # So that an eviction with equal arguments reaches this call's key too.
            key_of_equals = self.template.key_of_equals(args, kwargs)
            if key_of_equals and key_of_equals != self.template.key(args, kwargs):
                tags += (tag_key(prefix + key_of_equals),)
        if detail:
            if detail not in self._forms_by_detail:
                self._forms_by_detail[detail] = self.form.by(self._author(detail), self.not_found)
            return self._forms_by_detail[detail], tags
        return self.form, tags

    def _author(self, detail: str) -> bytes:
        return digest(f"{self.name} {detail}" if detail else self.name, ANY_AUTHOR)

    def spec(self, args: Sequence[Any], kwargs: Mapping[str, Any], prefix: str) -> Spec:
        return self._spec(*self.form_and_tags(args, kwargs, prefix), args, kwargs)

    def request(
        self, form: Form, tags: tuple[str, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Request:
        context = self.template.context
        own = {name: kwargs[name] for name in kwargs if name not in context} if context else kwargs
        loader = functools.partial(self.function, *args, **own)
        spec = self._spec(form, tags, args, kwargs)
        return Request(loader, spec, self.ttl_s, self.timeout_s, self.background)

    def _spec(
        self, form: Form, tags: tuple[str, ...], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Spec:
        if not self.is_plain:
            self._identity.check_class(args, kwargs)
            if self.template.has_objects(args, kwargs):
                stored_author = self._author(self._identity.as_stored_by_0_2(args, kwargs))
                form = replace(form, stored_author=stored_author)
        id_of = (lambda _: self._ids(args, kwargs)[0]) if self.guard else None
        return Spec(form, tags, self.template.family, id_of, self._odd, self.template.context)

    def _odd(self, key: str) -> bool:
        """A filter knows its columns' types, so the ids in it are for the guard to judge."""
        guarded: Collection[str] = (self.guard.by or self.template.paths) if self.guard else ()
        return self.template.has_odd_id(key, guarded)

    def _ids(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[GuardedId]:
        return [self.guard.id_among(self.template.fields(args, kwargs))] if self.guard else []

    def finish(self, wrapper: Any, invalidate: Callable[[str], Any]) -> Any:
        def helpers(*bound: object) -> dict[str, Any]:
            def key(*args: Any, **kwargs: Any) -> str:
                kwargs = self.with_context(kwargs, may_give=True)
                given = args[1:] if bound and args and args[0] is bound[0] else args
                # An eviction by markup is meant for the entry of the same text.
                kwargs = {name: unmarked(value) for name, value in kwargs.items()}
                full = self.template.with_ignored(bound, [*map(unmarked, given)], kwargs)
                made = Key(self.template.key(full, kwargs))
                made.template, made.ids = self.template, self._ids(full, kwargs)
                made.as_given = self.template.as_given(full, kwargs)
                made.key_of_equals = self.template.key_of_equals(full, kwargs)
                made.spec = functools.partial(self.spec, full, kwargs)
                return made

            return {
                "key": key,
                "invalidate": lambda *args, **kwargs: invalidate(key(*args, **kwargs)),
                "uncached": functools.partial(self.function, *bound) if bound else self.function,
            }

        vars(functools.update_wrapper(wrapper, self.function)).update(helpers())
        wrapper.cachectl_recipe = self  # for `cachectl stale`
        if not self.template.is_method:
            evaluate_for(wrapper, self.function)
            return wrapper
        wrapper._helpers = helpers
        return functools.update_wrapper(_Method(wrapper), wrapper)


class _Method(functools.partial[Any]):
    """Binds `self` in `key`, `invalidate` and `uncached` too. `inspect` sees through a partial."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if self.args or instance is None:
            return self if self.args else self.func
        bound = _Method(self.func, instance)
        bound.__doc__ = self.__doc__
        return bound

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Method) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> tuple[int, ...]:
        return tuple(map(id, (self.func, *self.args)))

    def __getattr__(self, name: str) -> Any:
        if name in ("__self__", "__func__") and self.args:
            return self.args[0] if name == "__self__" else self.func
        if name == "__signature__":
            return signature_of(functools.partial(self.func, *self.args))
        helpers = vars(self.func)["_helpers"](*self.args)
        return helpers.get(name) or getattr(self.func, name)


def _check_guard(guard: BloomGuard, fields: list[str]) -> None:
    if not isinstance(guard, BloomGuard):
        raise CacheUsageError("guard= takes a BloomGuard, as in guard=BloomGuard('users')")
    if not fields:
        raise CacheUsageError("a guarded function's key template needs a field, as in user:{id}")
    for name in guard.by:
        if name not in fields:
            raise CacheUsageError(
                f"'{name}' in by= is not a field of the key template", did_you_mean(name, fields)
            )
