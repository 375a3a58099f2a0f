"""What the library raises. A Redis fault is never among the errors of a read."""

from cachectl.errors import CachectlError, UsageError


class CacheError(CachectlError):
    """The base of every error below."""

    def __str__(self) -> str:
        # An application's traceback has no other place for the hint.
        return f"{self.args[0]}. {self.hint}" if self.hint else str(self.args[0])


class CacheUsageError(CacheError, UsageError):
    """A setting, an argument or a key template is wrong."""


class EncodeError(CacheUsageError, TypeError):
    """The loader's value cannot be stored, or would come back as something else."""


class RecursiveLoad(CacheError, RuntimeError):
    """A loader asked for the key that it is loading."""


class LoadTimeout(CacheError, TimeoutError):
    """The caller's deadline passed before there was a value."""


class LoadFailed(CacheError):
    """The loader that this caller waited for raised in another process, or was cancelled."""


class InvalidationFailed(CacheError):
    """Redis did not confirm an eviction, so other processes may still read the old value."""
