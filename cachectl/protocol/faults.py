"""What a failed connection or an error reply means: an outage, or a fault in the set-up."""

import re
import ssl

from cachectl.errors import CannotFinish
from cachectl.protocol.address import Endpoint, RedisAddress
from cachectl.protocol.connecting import may_lie_beyond_a_tunnel
from cachectl.protocol.providers import Provider

_DENIED = re.compile(r"^NOPERM|no permissions? to|executing the script can't|ACL failure")
_DENIED_COMMAND = re.compile(r"to run the '([\w|-]+)' command")
_UNKNOWN = re.compile(
    r"unknown|unsupported command|command (is )?not (available|supported)", re.IGNORECASE
)
_NO_SCRIPTS = re.compile(r"scripting (support )?(is )?disabled", re.IGNORECASE)
_OVER_THE_PLAN = re.compile(r"max (daily )?requests? limit exceeded")
_TOKENS = "A token that expires needs --password-command, or password= in the library."
BEHIND_A_PROXY = "If this is a proxy, use the address of a Redis behind it."


class ConnectionFault(CannotFinish):
    """The server could not be reached, or the connection was lost. That may pass by itself."""


class Unreachable(ConnectionFault):
    """An announced address that is down, or that the user's tunnel does not lead to."""


class HungUp(ConnectionFault):
    """The server closed the connection."""


class SetupFault(ConnectionFault):
    """A wrong password, certificate, ACL or address. That lasts until somebody mends it."""


class LoginFault(SetupFault):
    """There is no password to be had, or the server does not take it."""


class Refusal(Exception):
    """An error reply. Pipelines return it as a value. Its text can quote keys and values."""

    provider: Provider | None = None  # of the server that sent it, where that is known

    @property
    def code(self) -> str:
        # Redis 6.2 wraps an error inside a script.
        return "READONLY" if "-READONLY " in str(self) else str(self).partition(" ")[0]

    @property
    def denies_key(self) -> bool:
        """Whether the ACL allows the command, but not on this key."""
        return self.code == "NOPERM" and "to access" in str(self)

    @property
    def is_unknown_command(self) -> bool:
        return bool(_UNKNOWN.search(str(self).partition("'")[0][:60]))

    def barred(self, command: str) -> str | None:
        """Why `command`, such as "MEMORY USAGE", can never work as things are set up."""
        text = str(self)
        if self.provider and self.provider.refuses(command):
            return f"{self.provider.name} has no {command}"
        if _NO_SCRIPTS.search(text):
            return "the server has Lua scripts turned off (Garnet needs --lua)"
        if _OVER_THE_PLAN.search(text):
            return "the provider's plan has no commands left"
        if _DENIED.search(text) and "to access" in text:
            what = (
                "channel" if "channel" in text.partition("'")[0] or "' channel" in text else "key"
            )
            return f"the ACL denies a {what} that {command} needs"
        if _DENIED.search(text):
            named = _DENIED_COMMAND.search(text)
            if named and command.startswith("EVAL"):  # one inside the script
                command = named[1].upper()
            if command.startswith("CONFIG") and "User default " in text:
                return f"the server withholds {command}"  # as a provider does: nobody can grant it
            return f"the ACL denies {command} (grant +{command.lower().replace(' ', '|')})"
        return f"the server has no {command}" if self.is_unknown_command else None

    def reason(self, command: str) -> str:
        return self.barred(command) or f"the server refused {command}: {self}"


def turned_away(text: str, where: Endpoint) -> ConnectionFault | None:
    """From an error reply to a new connection's first commands. It can quote a password."""
    if re.search("WRONGPASS|invalid (username|password)|without any password", text, re.IGNORECASE):
        return LoginFault(
            f"{where} rejected the user name or password",
            "In a URL the password follows a colon. The cachectl command also reads REDISCLI_AUTH. "
            f"{_TOKENS}",
        )
    if "Authentication service is not available" in text:  # AWS's, for a moment now and then
        return ConnectionFault(f"{where} cannot check a token now: its IAM service is down")
    if re.search("NOAUTH|authentication required", text, re.IGNORECASE):
        return LoginFault(
            f"{where} needs a password",
            "Give the password in the URL. The cachectl command also reads REDISCLI_AUTH. "
            f"{_TOKENS}",
        )
    if text.startswith(("DENIED", "BUSY")) or "max number of clients" in text:
        fault = SetupFault if text.startswith("DENIED") else ConnectionFault
        return fault(f"{where} turned the connection away: {text[:160]}")
    return None


def how_to_map(announced: list[Endpoint]) -> str:
    pairs = (f"{each}=127.0.0.1:{port}" for port, each in enumerate(announced, 7001))
    return (
        "If you connect through a tunnel, open one tunnel for each address that the servers "
        f"announce. Then add --map {','.join(pairs)} with your ports, or put the same list in the "
        "URL as map=."
    )


def _never_connected(error: BaseException) -> bool:
    return not isinstance(error, ConnectionResetError | BrokenPipeError | ssl.SSLError)


def explain(
    error: BaseException, where: Endpoint, address: RedisAddress, timeout_s: float, answered: bool
) -> ConnectionFault:
    """From a socket's error. `answered` is whether this connection has ever had a reply."""
    why = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
    why = str(why).lower().replace("_", " ") or "timed out"
    if isinstance(error, ssl.SSLCertVerificationError):
        hint = "Give the authority that signed it: ?ssl_ca_certs=FILE in the URL or --cacert."
        if "mismatch" in error.verify_message:
            hint = (
                "Give the host name that is on the certificate, with ?sni=NAME in the URL or --sni."
            )
        elif re.search("self.signed", error.verify_message):
            hint += (
                " Heroku provides no authority file, so on Heroku use ?ssl_cert_reqs=none or "
                "--insecure."
            )
        return SetupFault(f"cannot verify the certificate of {where}: {error.verify_message}", hint)
    if (tunnel := address.route(where)) != where:
        where = Endpoint(f"{where} (mapped to {tunnel})")
    elif not answered and may_lie_beyond_a_tunnel(address, where) and _never_connected(error):
        is_frozen = isinstance(error, TimeoutError) and where.host == address.endpoints[0].host
        if not is_frozen:
            return Unreachable(f"cannot connect to Redis at {where}: {why}", how_to_map([where]))
    if isinstance(error, TimeoutError):
        hint = "The server is frozen or overloaded, or the timeout is too short."
        if address.tls and not answered:
            hint += " Or this port does not use TLS."
        return ConnectionFault(f"{where} did not answer within {timeout_s:g} s", hint)
    if answered:
        return HungUp(f"lost the connection to {where}: {why}")
    if _never_connected(error):
        return ConnectionFault(
            f"cannot connect to Redis at {where}: {why}",
            "Check the address, and that the server is running.",
        )
    # A server that is going down also hangs up. Only one that objects sends a TLS alert.
    objected = isinstance(error, ssl.SSLError) and re.search("alert|wrong version", why)
    return (SetupFault if objected else HungUp)(
        f"{where} ended the connection before answering: {why}",
        "The server may want a client certificate (ssl_certfile=, or --cert), or not use TLS."
        if address.tls
        else "If this port uses TLS, use a rediss:// URL or --tls.",
    )
