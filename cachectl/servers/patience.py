"""When a service stops trying, so that its supervisor notices and starts it afresh."""

import time

from cachectl.errors import CachectlError, CannotFinish
from cachectl.protocol.faults import LoginFault
from cachectl.units import format_duration

DEFAULT_GIVE_UP_S = 300
# A new process may be given a new password, and this one will not be.
_FOR_A_LOGIN_S = 10


class Patience:
    def __init__(self, give_up_s: float = DEFAULT_GIVE_UP_S) -> None:
        self._give_up_s = give_up_s
        self._stuck_since: float | None = None
        self._locked_out_since: float | None = None

    def progressed(self) -> None:
        self._stuck_since = self._locked_out_since = None

    def failed(self, error: CachectlError) -> None:
        """Raises once it has gone on for too long."""
        now = time.monotonic()
        self._stuck_since = self._stuck_since or now
        is_login = isinstance(error, LoginFault)
        self._locked_out_since = (self._locked_out_since or now) if is_login else None
        locked_out_s, stuck_s = now - (self._locked_out_since or now), now - self._stuck_since
        if locked_out_s >= _FOR_A_LOGIN_S or stuck_s >= self._give_up_s:
            took = format_duration(round(stuck_s, 1))
            raise CannotFinish(f"giving up after {took} with no progress: {error}", error.hint)
