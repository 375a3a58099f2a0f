"""Builds a key from a template such as `user:{id}` and a call's arguments."""

import contextlib
import datetime
import itertools
import re
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import Parameter
from typing import Any
from uuid import UUID

import msgspec

from cachectl.client.keys.arguments import checked_text, spelled_out
from cachectl.client.keys.context import Getters, with_context
from cachectl.client.keys.coverage import IDS, THE_REST, Path, left_out
from cachectl.client.keys.rows import IdField
from cachectl.client.storage.tags import tag_part
from cachectl.client.values.annotations import resolved, signature_of
from cachectl.client.values.forms import digest
from cachectl.errors import CacheUsageError, NoKey, did_you_mean
from cachectl.keynames import ids
from cachectl.keynames.templates import (
    DIGEST_MARK,
    SCALARS,
    TEXT_MARK,
    Layout,
    key_part,
    layout_of,
    text_in,
    value_in,
)
from cachectl.protocol.names import tag_key

_ONE_TYPE = (int, str, "int", "str", int | None, str | None, "int | None", "str | None")
_KINDS = {int: "i", UUID: "u", str: "t"}
PLAIN = frozenset([int, str, bool, type(None)])
_DIGEST = bytes(16)
_USUAL_NUMBER = re.compile("[1-9][0-9]{0,30}")  # 32 digits can be a uuid
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class _NoObject:
    """`{user.id}` of None. A function can tell that from an anonymous user, whose id is None."""


@dataclass(frozen=True, slots=True)
class _Field:
    before: str
    parameter: str
    attributes: Path
    separator: str
    mixed_types: bool
    kind: str  # as in keynames.ids, if the annotation shows it

    def value(self, arguments: Mapping[str, Any]) -> Any:
        if self.parameter not in arguments:
            raise TypeError(f"missing the argument '{self.parameter}', which the key needs")
        value = arguments[self.parameter]
        for name in self.attributes:
            if value is None:
                return _NoObject()
            try:
                value = getattr(value, name)
            except AttributeError as error:
                raise NoKey(f"{value.__class__.__name__} has no attribute '{name}'") from error
        if self.kind in ("i", "u") and (usual := ids.spell(self.kind, [value])):
            return int(usual) if self.kind == "i" else usual.decode()
        return value

    def plain_value(self, arguments: Mapping[str, Any]) -> Any:
        """For a tag or a filter, to which no object is the same as no id."""
        value = self.value(arguments)
        return None if type(value) is _NoObject else value

    def text(self, value: Any, *, exact: bool = True) -> str:
        """Unless `exact`, equal values have one text, whatever their order or time zone."""
        if isinstance(value, str):
            value = value if type(value) is str else checked_text(value)
        elif not isinstance(value, SCALARS):
            return DIGEST_MARK + digest(spelled_out(value, in_order=exact), _DIGEST).hex()
        elif exact and isinstance(value, datetime.datetime) and (zone := _zone_of(value)):
            value = f"{value}[{zone}]"
        return key_part(value, self.separator, mixed_types=self.mixed_types)

    def spellings(self, text: str) -> list[str]:
        if _USUAL_NUMBER.fullmatch(text):  # a quicker way to the same answer
            return [text, TEXT_MARK + text] if self.mixed_types else [text]
        forms = ids.usual_spellings(text_in(text))[: 1 if self.kind in ("i", "u") else None]
        plain = (key_part(form, self.separator) for form in forms)
        return list(dict.fromkeys([text, *plain, *map(self.text, forms)]))


def _zone_of(moment: datetime.datetime) -> str | None:
    """Its name, if it says more than the offset does."""
    if moment.tzinfo is None or moment.tzinfo.utcoffset(None) is not None:
        return None
    return getattr(moment.tzinfo, "key", None) or getattr(moment.tzinfo, "zone", None)


def _read_back(part: str, hint: Any) -> Any:
    value = value_in(part)
    if not isinstance(value, str):
        return value
    if hint is Any or part.startswith(TEXT_MARK) or typing.get_args(hint):
        number = re.fullmatch(r"-?\d+(\.\d+)?", part)
        return value if not number else float(part) if number[1] else int(part)
    return msgspec.convert(value, hint, strict=False)


def _annotation(function: Any, name: str) -> Any:
    """Without None or `Annotated`."""
    hint = resolved(function, name)
    while True:
        hint = getattr(hint, "__supertype__", hint)
        inner = [each for each in typing.get_args(hint) if each is not type(None)]
        optional = len(inner) == 1 and type(None) in typing.get_args(hint)
        if not optional and typing.get_origin(hint) is not typing.Annotated:
            return hint
        hint = inner[0]


def _can_vary(value: Any) -> bool:
    return not isinstance(value, SCALARS) or isinstance(value, datetime.datetime)


class KeyTemplate:
    """Every parameter of `function` is in the template or in `ignore`, or calls would collide."""

    def __init__(
        self,
        template: str,
        function: Callable[..., Any],
        ignore: Collection[str],
        context: Getters | None = None,
    ) -> None:
        self.text, self.context, self._function = template, context or {}, function
        self._signature = with_context(signature_of(function), self.context)
        parameters = self._signature.parameters
        self.layout = layout = layout_of(template)
        literals, self.paths = layout.literals, list(layout.fields)
        self._tail = literals[-1]
        self.tag_layouts: list[Layout] = []
        self._fields = [
            self._field(literals[at], path, layout.separators[at])
            for at, path in enumerate(self.paths)
        ]
        self.family = "*".join(re.sub(r"[\\*?\[\]]", r"\\\g<0>", text) for text in literals)
        self.example_key = "0".join(literals)
        plain = all(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._positional = tuple(parameters) if plain else None
        named = [each for each in parameters.values() if each.kind in _BY_NAME]
        self._named = frozenset(parameters) if len(named) == len(parameters) else None
        self._first = [each.name for each in named if each.kind == each.POSITIONAL_OR_KEYWORD]
        # For the commonest call: whole numbers, by position.
        self._numbered = [(f.before, [*parameters].index(f.parameter)) for f in self._fields]
        simple = plain and not any(field.attributes for field in self._fields)
        self._arity = len(parameters) if simple else -1

        ignored = {ignore} if isinstance(ignore, str) else set(ignore)
        in_keys = {field.parameter for field in self._fields}
        self._ignored = [name for name in parameters if name in ignored - in_keys]
        self.is_method = next(iter(parameters), None) in ("self", "cls")
        covered: dict[str, set[Path]] = {}
        for name, *attributes in (path.split(".") for path in [*self.paths, *ignored]):
            if name not in parameters:
                raise CacheUsageError(f"'{name}' in ignore= names no parameter")
            covered.setdefault(name, set()).add(tuple(attributes))
        for name in parameters:
            if name not in covered:
                raise self._leaves_out("parameter", name)
        # The objects of which the key holds only some fields.
        self._partly = {
            name: paths for name, paths in covered.items() if paths.isdisjoint([(), *IDS])
        }
        self._partly.pop("cls", None)
        for name in self._partly:
            if isinstance(cls := self._type_of(name), type):
                self._require_every_field(name, cls)
        self._ids = [
            IdField(field.parameter, field.attributes, covered[field.parameter])
            for field in self._fields
            if field.attributes[-1:] in IDS
        ]
        first = next(iter(parameters), "")
        self.minds_class = self.is_method and f"{first}.__class__" not in ignored
        self.takes_objects = bool(self._partly) or not all(field.kind for field in self._fields)

    def _field(self, before: str, path: str, separator: str | None) -> _Field:
        parameters = self._signature.parameters
        name, *attributes = path.split(".")
        if name not in parameters:
            raise CacheUsageError(
                f"{{{path}}} in the template or tags of '{self.text}' names no parameter",
                did_you_mean(name, parameters),
            )
        if not separator:
            raise CacheUsageError(
                f"the key template '{self.text}' needs a separator such as ':' after {{{path}}}"
            )
        mixed = not attributes and parameters[name].annotation not in _ONE_TYPE
        hint = Any if attributes else self._type_of(name)
        kind = _KINDS.get(hint, "") if isinstance(hint, type) else ""
        return _Field(before, name, tuple(attributes), separator, mixed, kind)

    def _type_of(self, name: str) -> Any:
        if name in self.context:
            return _annotation(self.context[name], "return")
        return _annotation(self._function, name)

    def tagger(self, tags: Sequence[str]) -> Callable[..., tuple[str, ...]]:
        """A function from a call and a prefix to its tags' keys. Each tag is a template too."""
        parts = []
        self.tag_layouts = list(map(layout_of, tags))
        for layout in self.tag_layouts:
            fields = [self._field("", path, ":") for path in layout.fields]
            parts.append((list(zip(layout.literals, fields, strict=False)), layout.literals[-1]))
        has_fields = any(fields for fields, _ in parts)

        def keys(args: Sequence[Any], kwargs: Mapping[str, Any], prefix: str) -> tuple[str, ...]:
            arguments = self._bind(args, kwargs) if has_fields else {}
            return tuple(
                tag_key(
                    "".join(
                        [prefix, *(t + tag_part(f.plain_value(arguments)) for t, f in each), end]
                    )
                )
                for each, end in parts
            )

        return keys

    def _leaves_out(self, what: str, name: str) -> CacheUsageError:
        whole, ignorable = name.partition(".")[0], name.removesuffix(f".{THE_REST}")
        addition = ignorable if whole == "self" else whole
        rest = (
            f", or ignore=['{whole}'] if the key already has every part of it that matters"
            if whole != ignorable
            else ""
        )
        return CacheUsageError(
            f"the key template '{self.text}' leaves out the {what} '{name}', "
            "so different calls would share a key",
            f"Put {{{addition}}} in the template. Or pass ignore=['{ignorable}'] if that never "
            f"changes the result{rest}.",
        )

    def _require_every_field(self, name: str, value: Any) -> None:
        if field := next(left_out(value, self._partly[name]), None):
            raise self._leaves_out("field", f"{name}.{field}")

    def with_ignored(
        self, bound: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Sequence[Any]:
        """The positional arguments of `key` or `invalidate`, which may leave ignored ones out."""
        names, rest = list(self._signature.parameters), list(args)
        padded, whole = [*bound], [*bound, *args]
        while rest:
            name = names[len(padded)] if len(padded) < len(names) else None
            padded.append(None if name in self._ignored else rest.pop(0))
        readings = {}
        for reading in (padded, whole) if len(padded) > len(whole) else ():
            with contextlib.suppress(TypeError, AttributeError, CacheUsageError):
                values = self.fields(reading, kwargs)
                pairs = zip(self._fields, map(values.__getitem__, self.paths), strict=True)
                if all(isinstance(value, SCALARS) for field, value in pairs if field.kind):
                    readings[self.key(reading, kwargs)] = reading
        # A number or a text is not an instance or a class.
        settled = self._ignored in (["self"], ["cls"]) and args and isinstance(args[0], SCALARS)
        if len(readings) > 1 and not settled:
            raise CacheUsageError(
                f"cannot tell whether the arguments include '{self._ignored[-1]}', "
                "which is ignored",
                "Pass them by name.",
            )
        return next(iter(readings.values()), whole)

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        if not kwargs and self._positional is not None and len(args) == len(self._positional):
            return dict(zip(self._positional, args, strict=True))
        # FastAPI and `context=` pass keywords, and `inspect` takes longer than the rest of a hit.
        arguments = {**dict(zip(self._first, args, strict=False)), **kwargs}
        if len(arguments) == len(args) + len(kwargs) and arguments.keys() == self._named:
            return arguments
        bound = self._signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def fields(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The value of each of `paths`."""
        arguments = self._bind(args, kwargs)
        pairs = zip(self.paths, self._fields, strict=True)
        return {path: field.plain_value(arguments) for path, field in pairs}

    def place_of(self, paths: Sequence[str]) -> tuple[int, int] | None:
        """If they are one parameter: its place in a call with no keywords, and of how many."""
        parameters = self._signature.parameters
        positional = all(p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.values())
        if len(paths) != 1 or paths[0] not in parameters or not positional:
            return None
        return list(parameters).index(paths[0]), len(parameters)

    def key(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Ignored parameters may be missing from the arguments."""
        key = ""
        if len(args) == self._arity and not kwargs:
            for before, place in self._numbered:
                if type(value := args[place]) is not int or value < 0:
                    break
                key += f"{before}{value}"
            else:
                return key + self._tail
        arguments = self._bind(args, kwargs)
        return "".join([f.before + f.text(f.value(arguments)) for f in self._fields]) + self._tail

    def has_objects(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """False for the commonest calls, for which the methods below have nothing to say."""
        if not self.takes_objects:
            return False
        is_whole = len(args) == self._arity and not kwargs
        return not (is_whole and PLAIN.issuperset(map(type, args)))

    def require_every_field(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> list[tuple[str, str]]:
        """Returns the rows that only an id stands for: each one's path, and its table."""
        if not (self._partly or self._ids):
            return []
        arguments = self._bind(args, kwargs)
        for name in self._partly:
            self._require_every_field(name, arguments[name])
        return [(each.path, table) for each in self._ids if (table := each.table(arguments))]

    def objects(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """The fields whose values are not plain, and whose annotations do not settle their type."""
        arguments = self._bind(args, kwargs)
        pairs = zip(self.paths, self._fields, strict=True)
        values = [(path, field.value(arguments)) for path, field in pairs if not field.kind]
        return [(path, value) for path, value in values if type(value) not in PLAIN]

    def own_parts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[str, ...]:
        """What the key holds of a method's own object."""
        fields = [field for field in self._fields if field.parameter in ("self", "cls")]
        arguments = self._bind(args, kwargs) if fields else {}
        return tuple(field.text(field.value(arguments)) for field in fields)

    def key_of_equals(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """If the arguments can be equal to others that have another key: one key for them all."""
        if not any(_can_vary(value) for _, value in self.objects(args, kwargs)):
            return None
        arguments = self._bind(args, kwargs)
        texts = (f.before + f.text(f.value(arguments), exact=False) for f in self._fields)
        return "".join(texts) + self._tail

    def as_given(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """The key with its ids spelled as the caller spells them, as other programs may."""
        arguments = self._bind(args, kwargs)
        texts = (f.before + f.text(replace(f, kind="").value(arguments)) for f in self._fields)
        return "".join(texts) + self._tail

    def spellings(self, key: str) -> list[str]:
        """The keys under which calls with the same ids can be stored. Empty if it is not ours."""
        if (parts := self.layout.parts_in(key)) is None:
            return []
        choices = (
            [field.before + text for text in field.spellings(part)]
            for field, part in zip(self._fields, parts, strict=True)
        )
        return ["".join(texts) + self._tail for texts in itertools.product(*choices)]

    def not_in_keys(self) -> str | None:
        """A parameter that a call needs, and that `arguments_in` cannot give."""
        parameters, whole = (
            self._signature.parameters,
            {f.parameter for f in self._fields if not f.attributes},
        )
        needed = (
            name
            for name, each in parameters.items()
            if each.kind == each.POSITIONAL_ONLY
            or name in self.context
            or (name not in whole and (each.default is each.empty or name not in self._ignored))
        )
        return next(needed, None)

    def arguments_in(self, key: str) -> dict[str, Any] | None:
        """Keyword arguments whose key this is, if it can be read back."""
        if (parts := self.layout.parts_in(key)) is None:
            return None
        try:
            arguments = {
                field.parameter: _read_back(text, _annotation(self._function, field.parameter))
                for field, text in zip(self._fields, parts, strict=True)
            }
            return arguments if self.key((), arguments) == key else None
        except (ValueError, TypeError, msgspec.ValidationError):
            return None

    def has_odd_id(self, key: str, but: Collection[str]) -> bool:
        """Whether it has an id such as "007", whose row would be evicted under another key."""
        texts = map(text_in, self.layout.parts_in(key) or ())
        return any(
            ids.is_odd(text)
            and (not (field.kind or field.attributes) or ids.is_hyphenated_uuid(text))
            for path, field, text in zip(self.paths, self._fields, texts, strict=False)
            if path not in but
        )
