"""Whether a load saw what only its caller's transaction can see. Then nobody else may get it."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from cachectl.client.databases import django, drivers, sqlalchemy
from cachectl.client.databases.uses import USES, Uses

_LIBRARIES = (*drivers.DRIVERS, "sqlalchemy", "django.db")


class Watch:
    """Around one call of a loader. Whatever it cannot tell counts as private."""

    def __init__(self, *, asynchronous: bool) -> None:
        self._asynchronous = asynchronous
        self.uses = Uses()

    async def prepare(self, loader: Any) -> None:
        if not any(name in sys.modules for name in _LIBRARIES):
            return
        try:
            sqlalchemy.listen()
            await django.listen(asynchronous=self._asynchronous)
            held = drivers.held_by(loader)
            drivers.note_held(self.uses, held)
            sqlalchemy.note_held(self.uses, held)
            await django.note_held(self.uses, held, asynchronous=self._asynchronous)
        except Exception:
            self.uses.private = True

    @contextlib.contextmanager
    def listening(self, enclosing: Sequence["Watch"]) -> Iterator[None]:
        token = USES.set((*(each.uses for each in enclosing), self.uses))
        try:
            yield
        finally:
            self.uses.open = False
            USES.reset(token)

    async def saw_private_rows(self) -> bool:
        if self.uses.private:
            return True
        try:
            for use in list(self.uses.by_owner.values()):
                if await use.is_private(asynchronous=self._asynchronous):
                    return True
        except Exception:
            return True
        return False


async def has_written(*, asynchronous: bool) -> bool:
    """Whether this thread is in a Django transaction that has written, or keeps a snapshot."""
    watch = Watch(asynchronous=asynchronous)
    await django.note_all(watch.uses, asynchronous=asynchronous)
    return await watch.saw_private_rows()
