"""Passwords that expire: where the next one comes from, and when to ask for it."""

import base64
import contextlib
import datetime
import json
import random
import re
import shlex
import subprocess
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from cachectl.errors import UsageError

PasswordSource = Callable[[], str | Awaitable[str]]
Password = str | PasswordSource

PATIENCE_S = 30  # for a source to answer
RETRY_S = 20  # after a renewal has failed, while the old login may still hold
_LONGEST_LOGIN_S = 300  # a third of the shortest life that a provider gives a token
_SHORTEST_LOGIN_S = 0.5
_LONGEST_TOKEN = 65_536
_LIKE_A_SECRET = re.compile(r"\S{32,}")


class NoToken(Exception):
    """Its text is safe to show."""


@dataclass(frozen=True)
class PasswordCommand:
    """Prints a password. Its arguments may be secret too, so they are never shown."""

    words: tuple[str, ...] = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> "PasswordCommand":
        try:
            words = shlex.split(text)
        except ValueError:
            raise UsageError("the password command has a quote that is not closed") from None
        if not words:
            raise UsageError("the password command is empty")
        if {"|", "&&", "||", ";", "<", ">"} & set(words):
            raise UsageError("the password command runs with no shell", "Wrap it in sh -c '...'.")
        return cls(tuple(words))

    def __call__(self) -> str:
        try:
            ran = subprocess.run(
                self.words, stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE_S
            )
        except subprocess.TimeoutExpired:
            raise NoToken(f"the password command did not end within {PATIENCE_S} s") from None
        except OSError as error:
            raise NoToken(f"cannot run the password command: {error.strerror}") from None
        printed = ran.stdout.decode("utf-8-sig", errors="replace")
        if ran.returncode:
            said = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            for secret in printed.split():
                said = said.replace(secret, "***")
            why = f": {_LIKE_A_SECRET.sub('***', said)[:200]}" if said else ""
            raise NoToken(f"the password command exited with {ran.returncode}{why}")
        return printed


def checked(answer: object) -> str:
    """What a source gave, without the line's end."""
    token = answer.strip("\r\n") if isinstance(answer, str) else None
    if token is None:
        raise NoToken(f"the source of the password gave a {type(answer).__name__}, not text")
    if not token.strip():
        raise NoToken("the source of the password gave nothing")
    if "\n" in token or len(token) > _LONGEST_TOKEN:
        raise NoToken(
            "the source of the password gave more than one line, but a token must be one line"
        )
    return token


def renew_after_s(token: str) -> float:
    """How long a login with it may stand: a third of what is left, if the token says.

    Some sources repeat a token until shortly before its end, so the tries come closer together.
    """
    left_s = _ends_at(token) - time.time()
    wait_s = min(left_s / 3, _LONGEST_LOGIN_S) if left_s > 0 else _LONGEST_LOGIN_S
    # Connections that were opened together must not all ask together.
    return max(wait_s * random.uniform(0.8, 1), _SHORTEST_LOGIN_S)


def _ends_at(token: str) -> float:
    """Entra's is a JWT, and AWS's a signed URL. 0 for any other."""
    with contextlib.suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
        if signed := re.search(r"X-Amz-Date=(\w+)", token):
            life_s = int(re.findall(r"X-Amz-Expires=(\d+)", token)[0])
            return datetime.datetime.fromisoformat(signed[1]).timestamp() + life_s
        return float(json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["exp"])
    return 0
