"""What a failed connection or an error reply means: an outage, or a fault in the set-up."""

import re
import ssl

from cachectl.errors import CannotFinish
from cachectl.protocol.address import Endpoint, RedisAddress

_DENIED = re.compile(r"^NOPERM|no permissions? to|executing the script can't|ACL failure")
_DENIED_COMMAND = re.compile(r"to run the '([\w|-]+)' command")


class ConnectionFault(CannotFinish):
    """The server could not be reached, or the connection was lost. That may pass by itself."""


class SetupFault(ConnectionFault):
    """A wrong password, certificate, ACL or address. That lasts until somebody mends it."""


class Refusal(Exception):
    """An error reply. Pipelines return it as a value. Its text can quote keys and values."""

    @property
    def code(self) -> str:
        # Redis 6.2 wraps an error inside a script.
        return "READONLY" if "-READONLY " in str(self) else str(self).partition(" ")[0]

    @property
    def denies_key(self) -> bool:
        """Whether the ACL allows the command, but not on this key."""
        return self.code == "NOPERM" and "to access" in str(self)

    def barred(self, command: str) -> str | None:
        """Why `command`, such as "MEMORY USAGE", can never work as things are set up."""
        text = str(self)
        if _DENIED.search(text) and "to access" in text:
            what = (
                "channel" if "channel" in text.partition("'")[0] or "' channel" in text else "key"
            )
            return f"the ACL denies a {what} that {command} needs"
        if _DENIED.search(text):
            named = _DENIED_COMMAND.search(text)
            if named and command.startswith("EVAL"):  # one inside the script
                command = named[1].upper()
            return f"the ACL denies {command} (grant +{command.lower().replace(' ', '|')})"
        return f"the server has no {command}" if "unknown" in text.lower()[:40] else None

    def reason(self, command: str) -> str:
        return self.barred(command) or f"the server refused {command}: {self}"


def turned_away(text: str, where: Endpoint) -> ConnectionFault | None:
    """From an error reply to a new connection's first commands. It can quote a password."""
    if re.search("WRONGPASS|invalid (username|password)|without any password", text, re.IGNORECASE):
        return SetupFault(
            f"{where} rejected the user name or password",
            "In a URL a password follows a colon. The command also takes REDISCLI_AUTH.",
        )
    if re.search("NOAUTH|authentication required", text, re.IGNORECASE):
        return SetupFault(
            f"{where} needs a password", "Give it in the URL, or to the command in REDISCLI_AUTH."
        )
    if text.startswith(("DENIED", "BUSY")) or "max number of clients" in text:
        fault = SetupFault if text.startswith("DENIED") else ConnectionFault
        return fault(f"{where} turned the connection away: {text[:160]}")
    return None


def explain(
    error: BaseException, where: Endpoint, address: RedisAddress, timeout_s: float, answered: bool
) -> ConnectionFault:
    """From a socket's error. `answered` is whether this connection has ever had a reply."""
    why = getattr(error, "reason", None) or getattr(error, "strerror", None) or error
    why = str(why).lower().replace("_", " ")
    if isinstance(error, ssl.SSLCertVerificationError):
        return SetupFault(
            f"cannot verify the certificate of {where}: {error.verify_message}",
            "Give the name that is on it, with ?sni=NAME in the URL or --sni."
            if "mismatch" in error.verify_message
            else "Give the authority that signed it: ?ssl_ca_certs=FILE in the URL or --cacert.",
        )
    if isinstance(error, TimeoutError):
        hint = "The server is frozen or overloaded, or the timeout is too short."
        hint += " Or this port does not use TLS." * bool(address.tls and not answered)
        return ConnectionFault(f"{where} did not answer within {timeout_s:g} s", hint)
    if answered:
        return ConnectionFault(f"lost the connection to {where}: {why}")
    if not isinstance(error, ConnectionResetError | BrokenPipeError | ssl.SSLError):
        return ConnectionFault(
            f"cannot connect to Redis at {where}: {why}",
            "Check the address, and that the server is running.",
        )
    # A server that is going down also hangs up. Only one that objects sends a TLS alert.
    objected = isinstance(error, ssl.SSLError) and re.search("alert|wrong version", why)
    return (SetupFault if objected else ConnectionFault)(
        f"{where} ended the connection before answering: {why}",
        "The server may want a client certificate (ssl_certfile=, or --cert), or not use TLS."
        if address.tls
        else "If this port uses TLS, use a rediss:// URL or --tls.",
    )
