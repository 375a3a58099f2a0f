"""Which keys a template such as `user:{id}` names, and the ids in them."""

from cachectl.errors import CacheUsageError, UsageError
from cachectl.keynames import globs
from cachectl.keynames.shapes import squeeze
from cachectl.keynames.templates import layout_of, text_in, value_in
from cachectl.keyspace.classify import named_family
from cachectl.keyspace.families import OwnRoles
from cachectl.protocol.names import OWN_PREFIX


class KeyPattern:
    def __init__(self, template: str) -> None:
        try:
            self._layout = layout_of(template)
        except CacheUsageError as error:
            problem = error.args[0] if template else "the key template is empty"
            raise UsageError(problem, "It looks like 'user:{id}'.") from None
        literals, self.fields = list(self._layout.literals), list(self._layout.fields)
        if not all(literals[1:-1]):
            raise UsageError(f"'{template}' needs a separator between its fields")
        raw = [literal.encode(errors="surrogateescape") for literal in literals]
        self.literals, self.glob = literals, b"*".join(map(globs.quote, raw))
        self.family = globs.to_text(self.glob)
        self._role, self._own_roles = named_family(self.family).role, OwnRoles()

    def select(self, names: list[bytes]) -> list[bytes]:
        return [
            name
            for name in names
            if self._layout.parts_in(name.decode(errors="surrogateescape"), escaped=False)
            is not None
            and not name.startswith(OWN_PREFIX)
        ]

    def may_be_state(self, name: bytes) -> bool:
        """`job:lock` fits `job:{name}`, and need not be one of the jobs."""
        role = self._own_roles[squeeze([name])[0]]
        return (role.marked and role is not self._role) or self._own_roles.hides_marker(name)

    def ids(self, key: bytes, *, escaped: bool) -> list[str] | None:
        """`escaped` is for the library's keys. None if they are not text."""
        try:
            parts = self._layout.parts_in(key.decode(), escaped=escaped)
        except UnicodeDecodeError:
            return None
        if parts is None:
            return None
        return list(map(_as_postgres_reads, parts) if escaped else parts)


def _as_postgres_reads(part: str) -> str:
    value = value_in(part)
    if isinstance(value, bool):
        return str(value).lower()
    return f"\\x{value.hex()}" if isinstance(value, bytes) else text_in(part)
