"""A real server behind a small proxy, which refuses and hides what a managed service does."""

import asyncio
import base64
import contextlib
import json
import re
import secrets
import ssl
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

import hiredis

from cachectl.protocol.cluster import slot_of
from cachectl.sandbox.processes import HOST

UNKNOWN = "ERR unknown command '{}'"
NOPERM = "NOPERM User default has no permissions to run the '{}' command"
CROSSSLOT = "CROSSSLOT Keys in request don't hash to the same slot"
_NOTHING = object()


@dataclass(frozen=True)
class Ways:
    """How a service differs from Redis."""

    refused: str = ""  # commands, with | before a subcommand
    refusal: str = UNKNOWN
    sections: str = ""  # of INFO, if it has only these
    info: dict = field(default_factory=dict)  # fields that it adds or changes, or None to hide one
    settings: str = ""  # that CONFIG takes, if it takes only these
    one_slot: str = ""  # commands whose keys must share a slot, as those of scripts then must
    as_cluster: bool = False
    deaf_monitor: bool = False
    announces_misses: bool = True
    answers: dict = field(default_factory=dict)  # by command
    tls: str = ""  # which certificate
    provider: str = ""  # where the user must name it, as its host name cannot be copied


class Error(str):
    pass


def encode(reply):
    if isinstance(reply, Error | hiredis.ReplyError):
        return b"-%b\r\n" % str(reply).encode()
    if isinstance(reply, list):
        return b"*%d\r\n%b" % (len(reply), b"".join(map(encode, reply)))
    if isinstance(reply, bytes):
        return b"$%d\r\n%b\r\n" % (len(reply), reply)
    return b"$-1\r\n" if reply is None else b":%d\r\n" % reply


class Issuer:
    """Gives tokens like Entra's. A connection ends with its token, unless it has sent a newer."""

    def __init__(self, life_s=3600):
        self.life_s, self.ends_at = life_s, {}

    def __call__(self):
        ends_at = time.time() + self.life_s
        claims = base64.urlsafe_b64encode(json.dumps({"exp": ends_at}).encode()).decode()
        token = f"eyJ.{claims.rstrip('=')}.secret{secrets.token_hex(8)}"
        self.ends_at[token] = ends_at
        return token


class StandIn:
    def __init__(self, server, ways=None, issuer=None, certificates=None):
        self.server, self.ways, self.issuer = server, ways or Ways(), issuer
        self.sent, self.logins, self.expired = Counter(), [], 0
        self.client, self._writers = server.client, set()
        context, options = None, []
        if certificates:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates.cert, certificates.key)
            options.append(f"ssl_ca_certs={certificates.ca}&sni=localhost")
        if self.ways.tls == "self-signed":
            options = ["ssl_cert_reqs=none"]
        if self.ways.provider:
            options.append(f"provider={self.ways.provider}")
        self._loop = asyncio.new_event_loop()
        starting = asyncio.start_server(self._serve, HOST, 0, ssl=context)
        self._listener = self._loop.run_until_complete(starting)
        self.port = self._listener.sockets[0].getsockname()[1]
        self.url = f"redis{'s' if context else ''}://{HOST}:{self.port}/0?{'&'.join(options)}"
        self.url = self.url.removesuffix("?")
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        async def stop():
            self._listener.close()
            await self._cut()
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def cut(self):
        asyncio.run_coroutine_threadsafe(self._cut(), self._loop).result()

    async def _cut(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError, asyncio.CancelledError):
            await _Connection(self, writer).run(reader)
        self._writers.discard(writer)
        writer.close()


class _Connection:
    def __init__(self, service, writer):
        self.service, self.writer = service, writer
        self.replies = hiredis.Reader(notEnoughData=_NOTHING)
        self.pushing = self.ending = None
        self.subscribed = self.monitoring = False

    async def run(self, reader):
        self.upstream, self.to_server = await asyncio.open_connection(
            HOST, self.service.server.port
        )
        requests = hiredis.Reader()
        try:
            while data := await reader.read(1 << 16):
                requests.feed(data)
                await self.handle(list(iter(requests.gets, False)))
        finally:
            self.to_server.close()
            for pending in filter(None, (self.pushing, self.ending)):
                pending.cancel()

    async def handle(self, commands):
        waiting = []
        for command in commands:
            if self.monitoring and self.service.ways.deaf_monitor:
                break
            name = command[0].decode().lower()
            self.service.sent[name] += 1
            own = self.answer(name, command)
            if own is _NOTHING and name in ("subscribe", "monitor") and not self.pushing:
                await self.reply_to(waiting)
                self.pushing = asyncio.create_task(self.push())
            if own is _NOTHING:
                self.to_server.write(hiredis.pack_command(tuple(command)))
                self.monitoring |= name == "monitor"
                if name in ("subscribe", "unsubscribe"):
                    self.subscribed = name == "subscribe"
            if own is not _NOTHING or not self.pushing:
                waiting.append((name, own))
        await self.reply_to(waiting)

    async def reply_to(self, waiting):
        out = []
        for name, reply in waiting:
            while reply is _NOTHING and (reply := self.replies.gets()) is _NOTHING:
                if not (data := await self.upstream.read(1 << 16)):
                    raise ConnectionResetError
                self.replies.feed(data)
            is_info = name == "info" and isinstance(reply, bytes)
            out.append(encode(self.shown(reply) if is_info else reply))
        waiting.clear()
        self.writer.write(b"".join(out))

    async def push(self):
        with contextlib.suppress(OSError):
            while data := await self.upstream.read(1 << 16):
                self.writer.write(data)
        self.writer.close()

    def answer(self, name, command):
        """The proxy's own, or _NOTHING to pass it on."""
        ways = self.service.ways
        both = f"{name}|{command[1].decode('latin-1').lower()}" if command[1:] else name
        if self.service.issuer and name == "auth" and not self.subscribed:
            return self.log_in(command[-1].decode())
        if self.service.issuer and not self.ending:
            return Error("NOAUTH Authentication required.")
        if {name, both} & set(ways.refused.split()):
            return Error(ways.refusal.format(name))
        if both in ways.answers:
            return ways.answers[both]
        if name == "config" and ways.settings and command[2].decode() not in ways.settings.split():
            return [] if both == "config|get" else Error("ERR Unsupported CONFIG parameter")
        if both == "config|set" and not ways.announces_misses:
            command[3] = command[3].replace(b"m", b"")
        if ways.as_cluster and name == "cluster":
            slots = [[0, 16_383, [HOST.encode(), self.service.port, b"0" * 40]]]
            return {"cluster|slots": slots, "cluster|info": b"cluster_state:ok"}.get(both, b"")
        keys = command[1:] if name in ways.one_slot.split() else []
        if ways.one_slot and name in ("eval", "evalsha"):
            keys = command[3 : 3 + int(command[2])]
        return Error(CROSSSLOT) if len(set(map(slot_of, keys))) > 1 else _NOTHING

    def log_in(self, token):
        left_s = self.service.issuer.ends_at.get(token, 0) - time.time()
        if left_s <= 0:
            return Error("WRONGPASS invalid username-password pair")
        self.service.logins.append("again" if self.ending else "first")
        if self.ending:
            self.ending.cancel()
        self.ending = asyncio.get_running_loop().call_later(left_s, self.expire)
        return b"OK"

    def expire(self):
        self.service.expired += 1
        self.writer.transport.abort()

    def shown(self, info):
        ways, lines = self.service.ways, []
        for section in re.split(r"(?m)^(?=# )", info.decode()):
            title, *fields = section.split("\r\n")
            if not ways.sections or title[2:].lower() in ways.sections.split():
                lines += [title, *fields]
        found = dict(line.split(":", 1) for line in lines if ":" in line)
        has_server = "# Server" in lines
        found |= {name: text for name, text in ways.info.items() if name in found or has_server}
        return "".join(f"{n}:{text}\r\n" for n, text in found.items() if text is not None).encode()
