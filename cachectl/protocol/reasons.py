"""Why the library did not store a value, or did not use an entry, and what to change."""

from dataclasses import dataclass
from enum import StrEnum


class Reason(StrEnum):
    """The keys of `FamilyStats.not_stored`."""

    UNSTORABLE = "unstorable"
    NO_KEY = "no_key"
    ODD_ID = "odd_id"
    MISSING_CONTEXT = "missing_context"
    TOO_MANY_TAGS = "too_many_tags"
    OTHER_TYPE = "other_type"
    OTHER_FUNCTION = "other_function"
    OTHER_TAGS = "other_tags"
    OTHER_SHAPE = "other_shape"
    UNREADABLE = "unreadable"
    TRANSACTION = "transaction"
    BEING_WRITTEN = "being_written"
    EVICTED_MEANWHILE = "evicted_meanwhile"
    RAISED = "raised"
    NOT_FOUND = "not_found"
    REDIS_FAILED = "redis_failed"


@dataclass(frozen=True)
class Explanation:
    what: str
    change: str
    is_usual: bool = False  # a healthy application has some


EXPLANATIONS: dict[str, Explanation] = {
    Reason.UNSTORABLE: Explanation(
        "The value cannot be stored.",
        "Return plain data, annotate its type, or use codec=PickleCodec(secret).",
    ),
    Reason.NO_KEY: Explanation(
        "No cache key could be made for the call, or for a cached call in its loader.",
        "If such calls are common, build their keys from plain arguments, or give the context= "
        "field a default.",
    ),
    Reason.ODD_ID: Explanation(
        "The id has an unusual spelling, such as 007 or an upper-case uuid, so evictions would "
        "miss its key.",
        "Annotate the parameter as int or UUID. If the digits are really text, annotate it as str.",
    ),
    Reason.MISSING_CONTEXT: Explanation(
        "A cached call in the loader has a context= field that this key lacks.",
        "Make the loader a @cached function with that field in its own context=. If the loader "
        "sets that value itself, make the inner call through .uncached.",
    ),
    Reason.TOO_MANY_TAGS: Explanation(
        "The cached calls in the loader have over 10,000 tags.",
        "Make those calls through .uncached, and give this function a tag of its own.",
    ),
    Reason.OTHER_TYPE: Explanation(
        "The key holds a hash, a list or other data, which is left alone.", "Use another key."
    ),
    Reason.OTHER_FUNCTION: Explanation(
        "Another function had stored the entry.",
        "Unless a function was just renamed, two functions are overwriting each other's entries. "
        "Give each its own template, or give both the same name=.",
    ),
    Reason.OTHER_TAGS: Explanation(
        "The entry lacked a tag that the caller named.",
        "Give every caller of a key the same tags.",
        is_usual=True,
    ),
    Reason.OTHER_SHAPE: Explanation(
        "The entry was stored for a type with other fields.",
        "If this continues after a deploy has finished, give each type its own key.",
        is_usual=True,
    ),
    Reason.UNREADABLE: Explanation(
        "The key held something that the codec cannot read.",
        "If another program, codec or secret uses these keys, give this cache a prefix=.",
    ),
    Reason.TRANSACTION: Explanation(
        "The loader could see rows as only its own transaction or session sees them, such as "
        "uncommitted writes.",
        "Make the call before the first write or after the commit, or in a new session.",
        is_usual=True,
    ),
    Reason.BEING_WRITTEN: Explanation(
        "The call was inside an invalidating block, or a writer had marked the key or its tag as "
        "being changed.",
        "Keep such blocks short, and read after them.",
        is_usual=True,
    ),
    Reason.EVICTED_MEANWHILE: Explanation(
        "The key, a tag, or something that the loader read was evicted during the load.",
        "Evict fewer keys or narrower tags. If the loader calls a cache on another Redis, use "
        ".uncached.",
        is_usual=True,
    ),
    Reason.RAISED: Explanation(
        "The loader raised an exception.",
        "If that means 'no such row', name the exception in not_found=.",
        is_usual=True,
    ),
    Reason.NOT_FOUND: Explanation(
        "The loader found no row, and that answer was not kept.",
        "Keep not_found_ttl above 0, and put only plain values in a not_found= exception.",
        is_usual=True,
    ),
    Reason.REDIS_FAILED: Explanation(
        "Redis did not answer, or refused.",
        "The application's log has the cause, and so does cache.check().",
        is_usual=True,
    ),
}
