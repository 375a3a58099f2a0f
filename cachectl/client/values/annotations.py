"""Reads annotations that may name a class which is defined later, or imported only for checking.

Before Python 3.14 such an annotation is a string. From then on, reading it raises NameError.
"""

import contextlib
import functools
import inspect
import sys
import typing
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib

    _LENIENT = annotationlib.Format.FORWARDREF

    def annotations_of(thing: Any) -> dict[str, Any]:
        if not hasattr(thing, "__annotate__"):
            return getattr(thing, "__annotations__", {})
        return annotationlib.get_annotations(thing, format=_LENIENT)

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function, annotation_format=_LENIENT)

else:

    def annotations_of(thing: Any) -> dict[str, Any]:
        return getattr(thing, "__annotations__", {})

    def signature_of(function: Any) -> inspect.Signature:
        return inspect.signature(function)


def evaluate_for(wrapper: Any, function: Any) -> None:
    """FastAPI 0.115 looks up an annotation that is text in the wrapper's module, which is ours."""
    if any(isinstance(each, str) for each in annotations_of(function).values()):
        with contextlib.suppress(Exception):
            wrapper.__signature__ = inspect.signature(function, eval_str=True)


def resolved(function: Any, name: str = "return") -> Any:
    """One annotation. `Any` if it is missing, or is text that does not evaluate."""
    while isinstance(function, functools.partial):
        function = function.func

    # Only this one: another may name a type that is imported for checking alone.
    def holder() -> None: ...

    holder.__annotations__ = {name: annotations_of(function).get(name, Any)}
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    scope = getattr(function, "__globals__", {})
    try:
        return typing.get_type_hints(holder, scope, include_extras=True)[name]
    except Exception:
        return Any
