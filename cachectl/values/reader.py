"""Takes the wrappings off a value one by one, telling each by its first bytes."""

import base64
import contextlib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from cachectl.protocol import entries
from cachectl.units import format_size
from cachectl.values import compression, javascript, message_pack, php, python, ruby
from cachectl.values.parsing import DAMAGE, MOST_BYTES, Layer, OverLimit
from cachectl.values.plain import Opaque, Text

_MOST_LAYERS = 8
_CONTROL = re.compile("[\0-\x08\x0e-\x1a\x1c-\x1f\x7f]")
_BASE64 = re.compile(rb"[\w+/-]{8}[\w+/\r\n-]*+={0,2}\s*")
_LEAST_UNSIGNED_BYTES = 4


@dataclass(frozen=True)
class Reading:
    layers: tuple[str, ...]  # outermost first
    data: Any = field(repr=False)  # plain data; `Opaque` if it could not be read
    expires_at_s: float | None = None  # the Unix time after which its reader takes it for a miss
    version: str | None = field(default=None, repr=False)  # that Rails' reader may ask for
    # The strings that `data` was read from. A column may hold one of them as it is.
    sources: tuple[str | bytes, ...] = field(default=(), repr=False)

    @property
    def format(self) -> str:
        return " > ".join(self.layers)

    @property
    def problem(self) -> str | None:
        return self.data.what if isinstance(self.data, Opaque) else None


def _signed(raw: bytes) -> Layer:
    return Layer("signature", raw[len(entries.SIGNED) + entries.SIGNATURE_BYTES :])


def _library_entry(raw: bytes) -> Layer:
    if (entry := entries.parse(raw, -1)) is None:
        raise ValueError("damaged")
    return Layer("cachectl entry", entry.payload if entry.kind == entries.VALUE else None)


def _after(name: str, separator: bytes, raw: bytes) -> Layer:
    return Layer(name, raw.partition(separator)[2])


@dataclass(frozen=True)
class _Format:
    name: str
    signature: bytes
    unwrap: Callable[[bytes], Layer] | None = None  # None if it is only named

    @cached_property
    def _pattern(self) -> re.Pattern[bytes]:
        return re.compile(self.signature, re.DOTALL)

    def fits(self, raw: bytes) -> bool:
        return bool(self._pattern.match(raw))


_PICKLE = rb"\x80[\x02-\x05]"
# Protocols 0 and 1 have no header. A sentence can parse as one, but not with a memo's number.
_OLD_PICKLE = rb"(?>[(cV].*?p\d+\n|[IFL][-\d.e+]+L?\n(?=\.\Z)|[}\]]q\0|[(cX].*?q\0).*+(?<=\.)"
_DOGPILE_ENTRY = rb'\{"ct": [^|{]*\}\|'
_FORMATS = (
    _Format("JSON", rb'(?:\xef\xbb\xbf)?\s*[{\["]', javascript.json_or_keyv),
    _Format("pickle", _PICKLE + b"|" + _OLD_PICKLE, python.pickled),
    _Format("cachelib entry", b"!" + _PICKLE, partial(_after, "cachelib entry", b"!")),
    _Format("dogpile entry", _DOGPILE_ENTRY, partial(_after, "dogpile entry", b"|")),
    _Format("Marshal", rb"\x04\x08", ruby.marshal),
    _Format("Rails entry", ruby.ENTRY_7_0, ruby.entry_7_0),
    _Format("Rails entry", ruby.ENTRY_7_1, ruby.entry_7_1),
    _Format("MessagePack", rb"\xcc\x80.", message_pack.of_rails),
    _Format("PHP serialize", rb'[aOCE]:\d+:|s:\d+:"|[idb]:[-+\w.]+;\Z|N;\Z', php.serialized),
    _Format("igbinary", rb"\0\0\0\x02", php.binary),
    _Format("Symfony item", php.TAGGED_ITEM, php.tagged_item),
    _Format("cachectl entry", entries.MAGIC, _library_entry),
    _Format("signature", entries.SIGNED, _signed),
    *(
        _Format(name, signature, partial(compression.decompress, name))
        for name, signature in compression.SIGNATURES.items()
    ),
    _Format("Java serialization", rb"\xac\xed\0\x05"),
    _Format(".NET BinaryFormatter", rb"\0\x01\0\0\0\xff{4}"),
    _Format("V8 serialization", rb"\xff[\x0d-\x10]"),
    _Format("a HyperLogLog", rb"HYLL[\0\x01]"),
    _Format("YAML", rb"---\s"),
)
_ANY_FORMAT = re.compile(b"|".join(each.signature for each in _FORMATS), re.DOTALL)
# How those values start that a framework has wrapped with a time or a version.
_ENVELOPE = re.compile(
    b"|".join(
        [_DOGPILE_ENTRY, javascript.KEYV_ENTRY, php.WRAPPED_ITEM, php.TAGGED_ITEM, *ruby.ENTRIES]
    ),
    re.DOTALL,
)
_COMPRESSED = re.compile(b"|".join(compression.SIGNATURES.values()))


def envelope(raw: bytes) -> Layer | None:
    """The framework's own wrapping, if it has one. Any other value is left unparsed.

    It never raises. If the wrapping cannot be read, an `Opaque` is inside.
    """
    for _ in range(_MOST_LAYERS):
        if _ENVELOPE.match(raw):
            return _by_signature(raw)
        if _ANY_FORMAT.match(raw):
            layer = _by_signature(raw) if _COMPRESSED.match(raw) else None
        else:
            layer = _decompressed_by_trial(raw) if _as_text(raw) is None else _from_base64(raw)
        if not (layer and isinstance(layer.inside, bytes)):
            break
        raw = layer.inside
    return None


def read(raw: bytes) -> Reading:
    """It never raises. Where it must stop, the layers so far and their expiry still stand."""
    layers: list[Layer] = []
    sources: list[str | bytes] = []
    value: Any = raw
    while isinstance(value, str | bytes) and not isinstance(value, Text):
        sources.append(value)
        if len(layers) >= _MOST_LAYERS:
            value = Opaque(f"it is wrapped over {_MOST_LAYERS} times")
        elif len(value) > MOST_BYTES:
            value = Opaque(f"it is over {format_size(MOST_BYTES)}")
        elif layer := _inside_text(value) if isinstance(value, str) else _inside_bytes(value):
            layers.append(layer)
            value = layer.inside
        else:
            break
    expires_at_s, version = math.inf, None
    for each in layers:
        version = version or each.version
        if each.expires_at_s is not None and math.isfinite(each.expires_at_s):
            expires_at_s = min(expires_at_s, each.expires_at_s)
    names = tuple([each.name for each in layers])
    expiry = None if expires_at_s == math.inf else expires_at_s
    return Reading(names, value, expiry, version, tuple(sources))


def _inside_text(text: str) -> Layer | None:
    """A string of some format is only that, unless all of it reads as another format."""
    raw = text.encode(errors="replace")
    layer = _by_signature(raw) or _from_base64(raw)
    return None if layer is None or isinstance(layer.inside, Opaque) else layer


def _inside_bytes(raw: bytes) -> Layer:
    signed = _by_signature(raw)
    if signed and not isinstance(signed.inside, Opaque):
        return signed
    if (text := _as_text(raw)) is not None:
        if signed and signed.name not in compression.SIGNATURES:  # x^2 starts like zlib
            return signed
        return _from_base64(raw) or Layer("text", Text(text))
    unknown = Layer("binary", Opaque("it is binary, in no known format"))
    return _by_trial(raw) or signed or unknown


def _as_text(raw: bytes) -> str | None:
    try:
        text = raw.decode()
    except UnicodeDecodeError:
        return None
    return None if _CONTROL.search(text) else text


def _by_signature(raw: bytes) -> Layer | None:
    """If formats fit and none can read it, the first is named."""
    if not _ANY_FORMAT.match(raw):
        return None
    failures = []
    for each in _FORMATS:
        if not each.fits(raw):
            continue
        problem = f"it is {each.name}, which cachectl does not read"
        try:
            if each.unwrap:
                return each.unwrap(raw)
        except OverLimit as limit:
            problem = f"it {limit}"
        except (*DAMAGE, RecursionError):
            problem = f"it starts like {each.name}, and is damaged or is something else"
        failures.append(Layer(each.name, Opaque(problem)))
    return failures[0]


def _from_base64(raw: bytes) -> Layer | None:
    """Many words are base64 of something, so it must hold a format of its own."""
    if not _BASE64.fullmatch(raw):
        return None
    with contextlib.suppress(ValueError):
        inside = base64.urlsafe_b64decode(raw + b"==")
        layer = _by_signature(inside)
        is_only_named = any(each.fits(inside) for each in _FORMATS if not each.unwrap)
        if layer and (is_only_named or not isinstance(layer.inside, Opaque)):
            return Layer("base64", inside)
    return None


def _by_trial(raw: bytes) -> Layer | None:
    """These formats have no signature."""
    try:
        if raw[0] >= 0x80:  # below that, it would be a number of one byte
            return message_pack.standard(raw)
    except OverLimit as limit:
        return Layer("binary", Opaque(f"it may be MessagePack, and {limit}"))
    except (*DAMAGE, RecursionError):
        pass
    return _decompressed_by_trial(raw)


def _decompressed_by_trial(raw: bytes) -> Layer | None:
    for method in compression.UNSIGNED:
        with contextlib.suppress(ValueError, OverLimit):
            layer = compression.decompress(method, raw)
            inside = layer.inside
            if len(inside) >= _LEAST_UNSIGNED_BYTES and (
                _ANY_FORMAT.match(inside) or _as_text(inside)
            ):
                return layer
    return None
