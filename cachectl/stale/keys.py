"""Which keys a template such as `user:{id}` names, and the ids in them."""

import re
from urllib.parse import unquote

from cachectl.errors import CacheUsageError, UsageError
from cachectl.keynames import globs
from cachectl.keynames.shapes import squeeze
from cachectl.keynames.templates import split
from cachectl.keyspace.classify import named_family
from cachectl.keyspace.families import OwnRoles
from cachectl.protocol.names import OWN_PREFIX


class KeyPattern:
    def __init__(self, template: str) -> None:
        try:
            literals, self.fields = split(template)
        except CacheUsageError as error:
            problem = error.args[0] if template else "the key template is empty"
            raise UsageError(problem, "It looks like 'user:{id}'.") from None
        if not all(literals[1:-1]):
            raise UsageError(f"'{template}' needs a separator between its fields")
        raw = [literal.encode(errors="surrogateescape") for literal in literals]
        self.literals, self.glob = literals, b"*".join(map(globs.quote, raw))
        self.family = globs.to_text(self.glob)
        # A field stops at a colon, so that user:{id} leaves user:7:cart alone.
        self._parts = re.compile(b"([^:]+)".join(map(re.escape, raw)), re.DOTALL).fullmatch
        self._role, self._own_roles = named_family(self.family).role, OwnRoles()

    def select(self, names: list[bytes]) -> list[bytes]:
        return [name for name in names if self._parts(name) and not name.startswith(OWN_PREFIX)]

    def may_be_state(self, name: bytes) -> bool:
        """`job:lock` fits `job:{name}`, and need not be one of the jobs."""
        role = self._own_roles[squeeze([name])[0]]
        return (role.marked and role is not self._role) or self._own_roles.hides_marker(name)

    def ids(self, key: bytes, *, escaped: bool) -> list[str] | None:
        """`escaped` is for the library's keys. None if they are not text."""
        parts = self._parts(key)
        try:
            texts = [part.decode() for part in parts.groups()] if parts else []
        except UnicodeDecodeError:
            return None
        return list(map(_unescaped, texts)) if escaped else texts


def _unescaped(text: str) -> str:
    if text in ("%true", "%false"):
        return text[1:]
    return f"\\x{text[2:]}" if text.startswith("%x") else unquote(text.removeprefix("%s"))
