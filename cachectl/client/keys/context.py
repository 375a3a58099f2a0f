"""`context=`: fields of a key that are no arguments, such as the request's tenant."""

import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

from cachectl.client.values.annotations import annotations_of
from cachectl.errors import CacheUsageError

Context = Mapping[str, Callable[[], Any] | ContextVar[Any]]
Getters = dict[str, Callable[[], Any]]


def getters_of(context: Context | None) -> Getters:
    if not isinstance(context, Mapping | None):
        raise CacheUsageError("context= takes a dict, as in {'tenant': current_tenant}")
    getters: Getters = {}
    for name, source in (context or {}).items():
        if not (isinstance(name, str) and name.isidentifier()):
            raise CacheUsageError(f"{name!r} in context= cannot be a field of a template")
        getters[name] = source.get if isinstance(source, ContextVar) else source
        if not callable(getters[name]) or inspect.iscoroutinefunction(source):
            raise CacheUsageError(
                f"'{name}' in context= must be a plain function or a ContextVar",
                "Pass the function without calling it.",
            )
    return getters


def with_context(signature: inspect.Signature, getters: Getters) -> inspect.Signature:
    """To a template, each field is one more keyword argument."""
    for name in getters:
        if name in signature.parameters:
            raise CacheUsageError(f"'{name}' is both a parameter and a field of context=")
    empty, by_keyword = inspect.Parameter.empty, inspect.Parameter.KEYWORD_ONLY
    added = [
        inspect.Parameter(name, by_keyword, annotation=annotations_of(get).get("return", empty))
        for name, get in getters.items()
    ]
    parameters = sorted([*signature.parameters.values(), *added], key=lambda each: each.kind)
    return signature.replace(parameters=parameters)
