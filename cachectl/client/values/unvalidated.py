"""Decodes pydantic models without their validators, which the stored data has already passed."""

import functools
import sys
from collections.abc import Callable
from typing import Any

_VALIDATORS = ("function-after", "function-before", "function-wrap")
_NO_SCHEMAS = ("metadata", "serialization", "default")


def decoder_without_validators(type: Any) -> Callable[[bytes], Any] | None:
    """None if it has none. Whoever stores a value checks that this gives it back the same."""
    schema = sys.modules["pydantic"].TypeAdapter(type).core_schema
    removed: list[Any] = []
    bare = _without_validators(schema, removed)
    if not removed:
        return None
    try:  # without the last argument, it would use each model's own validator after all
        validator = sys.modules["pydantic_core"].SchemaValidator(bare, None, False)
    except Exception:  # an older pydantic, or a schema that needs its validators
        return None
    return functools.partial(validator.validate_json, by_alias=False, by_name=True)


def _without_validators(part: Any, removed: list[Any]) -> Any:
    if type(part) is list:
        return [_without_validators(each, removed) for each in part]
    if type(part) is not dict:
        return part
    if part.get("type") in _VALIDATORS:
        removed.append(part)
        inner = _without_validators(part["schema"], removed)
        return inner | {"ref": part["ref"]} if "ref" in part else inner
    is_schema = isinstance(part.get("type"), str)  # and not the fields of a model, by name
    return {
        name: each if is_schema and name in _NO_SCHEMAS else _without_validators(each, removed)
        for name, each in part.items()
    }
