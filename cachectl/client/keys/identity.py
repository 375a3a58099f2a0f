"""Which calls of one function get one entry: those with one key. Others are refused."""

import enum
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from cachectl.client.keys.arguments import spelled_out
from cachectl.client.keys.authors import Authors
from cachectl.client.keys.templates import PLAIN, KeyTemplate
from cachectl.errors import CacheUsageError


@functools.lru_cache(maxsize=1024)
def _class_name(cls: type) -> str:
    """The classes that one factory makes have one name, and differ in their attributes."""
    made = "<locals>" in cls.__qualname__
    held = {k: v for k, v in vars(cls).items() if made and type(v) in PLAIN and k[:2] != "__"}
    return f"{cls.__qualname__}{held}"


class Identity:
    def __init__(self, name: str, template: KeyTemplate, authors: Authors) -> None:
        self._name, self._template, self._authors = name, template, authors

    def class_of(self, args: Sequence[Any]) -> str:
        """For a method, the part of its name that a subclass changes."""
        if not (self._template.minds_class and args):
            return ""
        return _class_name(args[0] if isinstance(args[0], type) else args[0].__class__)

    def check_class(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Before a method's read of Redis. A copy has the class in its stamp."""
        if name := self.class_of(args):
            own, field = ("cls", "cls") if isinstance(args[0], type) else ("self", "self.__class__")
            hint = (
                f"Put {{{field}.__name__}}, or another field that distinguishes the classes, in "
                "the template. If the classes return the same results, pass "
                f"ignore=['{own}.__class__']."
            )
            self._refuse_a_second(self._template.own_parts(args, kwargs), name, hint)

    def checked_tables(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """Of the rows that only an id stands for. Refuses objects that the key would mix up."""
        rows = self._template.require_every_field(args, kwargs)
        for path, table in rows:
            first = self._authors.first_class((self._name, self._template.family, path), table)
            if first != table:
                raise CacheUsageError(
                    f"the key template '{self._template.text}' gives one key to rows of "
                    f"{first} and {table} that have the same id",
                    f"Put {{{path}.__class__.__name__}} in the template. If the template already "
                    f"tells those rows apart, pass ignore=['{path}.__class__'].",
                )
        for path, value in self._template.objects(args, kwargs):
            if isinstance(value, enum.Enum):
                hint = (
                    "Use a separate cached function for each Enum class that is passed as "
                    f"{{{path}}}."
                )
                self._refuse_a_second((path, repr(value.value)), type(value).__qualname__, hint)
        return "".join(f" {table}" for _, table in rows)

    def as_stored_by_0_2(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
        """That version's entries also have the arguments that are objects in their author."""
        values = (value for _, value in self._template.objects(args, kwargs))
        return "".join(spelled_out(v, in_order=True) for v in values) + self.class_of(args)

    def _refuse_a_second(self, place: Hashable, name: str, hint: str) -> None:
        first = self._authors.first_class((self._name, self._template.family, place), name)
        if first != name:
            classes = " and ".join(each.partition("{")[0] for each in (first, name))
            raise CacheUsageError(
                f"the key template '{self._template.text}' gives one key to calls with the "
                f"classes {classes}",
                hint,
            )
