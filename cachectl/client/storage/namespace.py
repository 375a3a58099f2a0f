"""A cache's `prefix`. The rest of the library knows a key without it."""

from collections.abc import Iterable, Sequence

from cachectl.protocol.names import TAG_PREFIX


class Namespace:
    """A tag's record has the prefix inside its digest, so its key is the same on both sides."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def name(self, key: str) -> str:
        """The key as Redis and other programs know it."""
        return key if not self.prefix or key.startswith(TAG_PREFIX) else self.prefix + key

    def names(self, keys: Sequence[str]) -> Sequence[str]:
        return [*map(self.name, keys)] if self.prefix else keys

    def keys_among(self, names: Iterable[str]) -> list[str]:
        """Without the names of other applications."""
        own = (self.prefix, TAG_PREFIX)
        return [
            name if name.startswith(TAG_PREFIX) else name.removeprefix(self.prefix)
            for name in names
            if name.startswith(own)
        ]
