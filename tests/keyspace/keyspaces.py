"""Seeded key names in the styles of real frameworks, and of conventions nobody has seen."""

import random
import string
import uuid

BASE36 = string.ascii_lowercase + string.digits
BASE62 = string.ascii_letters + string.digits
BASE64 = BASE62 + "-_"
SYLLABLES = [c + v for c in "bcdfghklmnprstvz" for v in "aeiou"]


class Names(random.Random):
    def text(self, alphabet, length):
        return "".join(self.choices(alphabet, k=length))

    def hex(self, length=32):
        return self.text("0123456789abcdef", length)

    def uuid(self):
        return str(uuid.UUID(int=self.getrandbits(128), version=4))

    def number(self):
        return self.randrange(1, 10**7)

    def word(self):
        return "".join(self.choices(SYLLABLES, k=self.randint(2, 4)))

    def words(self, between, least=1):
        return between.join(self.word() for _ in range(self.randint(least, 4)))

    def ipv4(self):
        return ".".join(str(self.randrange(256)) for _ in range(4))

    def ipv6(self):
        groups = [f"{self.randrange(65536):x}" for _ in range(6)]
        return self.choice(["2001:db8::" + ":".join(groups[:2]), "2001:db8:" + ":".join(groups)])

    def java(self, name):
        return b"\xac\xed\x00\x05t\x00" + bytes([len(name)]) + name.encode()


# pattern: (the kind that names alone show, maker)
STYLES = {
    "product:*": ("unknown", lambda r: f"product:{r.number()}"),
    "product:*:lock": ("state", lambda r: f"product:{r.number()}:lock"),
    "user:*:profile": ("unknown", lambda r: f"user:{r.number()}:profile"),
    "user:*:prefs": ("unknown", lambda r: f"user:{r.number()}:prefs"),
    "user:email:*": ("unknown", lambda r: f"user:email:{r.word()}.{r.word()}@{r.word()}.com"),
    "member:*:feed": ("unknown", lambda r: f"member:{r.word()}:feed"),
    "search:*": ("unknown", lambda r: f"search:{r.words(' ')}"),
    "post:*:comments": ("unknown", lambda r: f"post:{r.words('-')}:comments"),
    "page:*": ("unknown", lambda r: f"page:https://shop.example/{r.words('/')}?ref={r.hex(6)}"),
    "short:*": ("unknown", lambda r: f"short:{r.text(BASE62, 7)}"),
    "commit:*": ("unknown", lambda r: f"commit:{r.hex(7)}"),
    "v2:order:*": ("unknown", lambda r: f"v2:order:{r.uuid().upper()}"),
    "avatar*": ("unknown", lambda r: f"avatar{r.number()}"),
    "thumb*": ("unknown", lambda r: f"thumb{r.hex()}"),
    "basket*": ("unknown", lambda r: f"basket{r.text(BASE62, 20)}"),
    "geo_*_weather": ("unknown", lambda r: f"geo_{r.word()}_weather"),
    "inv|*|stock": ("unknown", lambda r: f"inv|{r.number()}|stock"),
    "blob:*": ("unknown", lambda r: b"blob:" + r.randbytes(16)),
    "daily:*:visits": (
        "unknown",
        lambda r: f"daily:2026-{r.randint(1, 12):02}-{r.randint(1, 28):02}:visits",
    ),
    "{tenant*}:cart:*": ("unknown", lambda r: f"{{tenant{r.randrange(90)}}}:cart:{r.number()}"),
    "books::*": (
        "unknown",
        lambda r: r.choice([f"books::{r.number()}", f"books::SimpleKey [{r.number()},en]"]),
    ),
    ":1:template.cache.sidebar.*": ("cache", lambda r: f":1:template.cache.sidebar.{r.hex()}"),
    ":1:views.decorators.cache.cache_page..GET.*.en-us.UTC": (
        "cache",
        lambda r: f":1:views.decorators.cache.cache_page..GET.{r.hex()}.{r.hex()}.en-us.UTC",
    ),
    ":1:django.contrib.sessions.cache*": (
        "state",
        lambda r: f":1:django.contrib.sessions.cache{r.text(BASE36, 32)}",
    ),
    "views/products/show:*/products/*": (
        "unknown",
        lambda r: f"views/products/show:{r.hex()}/products/{r.number()}-20261231101500000000",
    ),
    "\\xac\\xed\\x00\\x05t*usr:*": ("unknown", lambda r: r.java(f"usr:{r.number()}")),
    "celery-task-meta-*": ("state", lambda r: f"celery-task-meta-{r.uuid()}"),
    "sess:*": ("state", lambda r: f"sess:{r.text(BASE64, 32)}"),
    "upload_*": ("unknown", lambda r: f"upload_{r.text(BASE64, 22)}"),
    "rl:*": ("state", lambda r: f"rl:{r.choice([r.ipv4, r.ipv6])()}"),
    "otp:*": ("state", lambda r: f"otp:+1555{r.number():07}"),
    "bull:email:*": ("state", lambda r: f"bull:email:{r.number()}"),
    "laravel-cache-tag:*:entries": ("index", lambda r: f"laravel-cache-tag:{r.word()}:entries"),
}


def make_keys(count, styles=STYLES, seed=1):
    """Up to `count` distinct keys of each style, shuffled, each with its family's pattern."""
    names = Names(seed)
    keys = {}
    for pattern in styles:
        for _ in range(count):
            key = STYLES[pattern][1](names)
            keys[key if isinstance(key, bytes) else key.encode()] = pattern
    pairs = list(keys.items())
    names.shuffle(pairs)
    return dict(pairs)
