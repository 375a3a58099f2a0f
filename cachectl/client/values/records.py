"""The fields of dataclasses, models and their like, and the shape of a type made of them."""

import dataclasses
import enum
import functools
import sys
import typing
from collections.abc import Iterator
from typing import Any

from cachectl.client.values.annotations import annotations_of


def is_model(cls: object) -> bool:
    """pydantic is the application's dependency, so it is never imported here."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", None)
    return base is not None and isinstance(cls, type) and issubclass(cls, base)


@functools.lru_cache(maxsize=1024)
def field_names(cls: Any) -> tuple[str, ...] | None:
    """None for a class that declares no fields."""
    if not isinstance(cls, type):
        return None
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if typing.is_typeddict(cls) or hasattr(cls, "__required_keys__"):
        return tuple(annotations_of(cls))
    if attributes := getattr(cls, "__attrs_attrs__", None):
        return tuple(attribute.name for attribute in attributes)
    if is_model(cls):
        return tuple(cls.model_fields)  # type: ignore[attr-defined]
    for holder in ("__struct_fields__", "_fields"):
        if (names := getattr(cls, holder, None)) is not None:
            return tuple(names)
    return None


def attributes_of(value: Any) -> dict[str, Any]:
    """All that an object holds, declared or not, but for what a `cached_property` keeps."""
    cls: type = type(value)
    found = {
        name: held
        for name, held in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(cls, name, None), functools.cached_property)
    }
    for name in slots_of(cls):
        if name not in found and hasattr(value, name):
            found[name] = getattr(value, name)
    return found


@functools.lru_cache(maxsize=1024)
def slots_of(cls: Any) -> tuple[str, ...]:
    if is_model(cls):
        return "__pydantic_extra__", "__pydantic_private__"
    declared = (vars(base).get("__slots__", ()) for base in cls.__mro__)
    names = (name for each in declared for name in ([each] if isinstance(each, str) else each))
    return (*(field_names(cls) or ()), *(name for name in names if not name.startswith("__")))


def _field_types(cls: Any, names: tuple[str, ...]) -> dict[str, Any]:
    if is_model(cls):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    hints = typing.get_type_hints(cls)
    return {name: hints.get(name, Any) for name in names}


def _parts(hint: Any) -> tuple[str, dict[str, Any], tuple[Any, ...]]:
    """A type's own name, and the types in it: by field, and in order."""
    hint = getattr(hint, "__supertype__", hint)
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if origin is typing.Annotated:
        return _parts(arguments[0])
    if origin is typing.Literal:
        return repr(sorted(map(repr, arguments))), {}, ()
    if type(origin).__name__ == "TypeAliasType":
        return "alias", {}, (origin.__value__, *arguments)
    if isinstance(origin, type) and issubclass(origin, enum.Enum):
        return repr([(member.name, member.value) for member in origin]), {}, ()
    if isinstance(origin, type) and (names := field_names(origin)) is not None:
        return "record", _field_types(origin, names), arguments
    name = getattr(origin, "__name__", type(origin).__name__)
    return "Union" if name == "UnionType" else name, {}, arguments


def shape_of(hint: Any, within: tuple[Any, ...] = ()) -> str:
    """Its fields' names and types, all the way down. A class's name is no part of it."""
    if hint in within:
        return f"^{within.index(hint)}"
    name, fields, arguments = _parts(hint)
    if name == "Union" and not within:  # None is stored as "not found", whatever the type
        arguments = tuple(each for each in arguments if each is not type(None))
        if len(arguments) == 1:
            return shape_of(arguments[0])
    inner = [shape_of(each, (*within, hint)) for each in arguments]
    named = sorted(f"{key}:{shape_of(each, (*within, hint))}" for key, each in fields.items())
    return f"{name}[{','.join([*named, *(sorted(inner) if name == 'Union' else inner)])}]"


def types_in(hint: Any, within: tuple[Any, ...] = ()) -> Iterator[Any]:
    if hint not in within:
        yield typing.get_args(hint)[0] if typing.get_origin(hint) is typing.Annotated else hint
        _, fields, arguments = _parts(hint)
        for each in (*fields.values(), *arguments):
            yield from types_in(each, (*within, hint))
