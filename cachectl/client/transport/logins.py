"""Asks the application for a token, without holding up its event loop."""

import asyncio
import inspect
from dataclasses import replace
from typing import Any

from cachectl.errors import CacheUsageError, UsageError
from cachectl.protocol import tokens
from cachectl.protocol.address import Endpoint, RedisAddress, parse_url
from cachectl.protocol.faults import LoginFault
from cachectl.protocol.tokens import NoToken, Password, PasswordSource


def with_password(server: Any, password: Password | None, *, asynchronous: bool) -> Any:
    """The password becomes part of the address, so a clone for another server is not sent it."""
    if password is None:
        return server
    if not (isinstance(password, str) or callable(password)):
        raise CacheUsageError("password must be text, or a function that returns it")
    if inspect.iscoroutinefunction(password) and not asynchronous:
        raise CacheUsageError("only AsyncCache can await a password")
    if not isinstance(server, str | RedisAddress):
        raise CacheUsageError(
            "password goes with a URL", "Give a redis-py client its own credential_provider."
        )
    try:
        return replace(parse_url(server) if isinstance(server, str) else server, password=password)
    except UsageError as error:
        raise CacheUsageError(str(error), error.hint) from None


async def token_from(source: PasswordSource, where: Endpoint, *, asynchronous: bool) -> str:
    try:
        if not asynchronous:
            return tokens.checked(source())
        async with asyncio.timeout(tokens.PATIENCE_S):
            answer = await asyncio.to_thread(source)
            return tokens.checked(await answer if inspect.isawaitable(answer) else answer)
    except NoToken as error:
        why = str(error)
    except Exception as error:  # its text may hold a secret
        why = f"the password function raised {type(error).__name__}"
    raise LoginFault(f"cannot log in to {where}: {why}")
