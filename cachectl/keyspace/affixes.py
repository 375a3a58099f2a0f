"""Finds the fixed start and end of segments whose middle varies: `user_*_profile`, `cart*`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from cachectl.keynames.shapes import drop_stems
from cachectl.keynames.words import ID, NUMBERED_NAME, OPEN, STEM, is_term

_HEAD = re.compile(rb"[0-9A-Za-z\x80-\xff]*[^0-9A-Za-z\x80-\xff](?=.)", re.DOTALL)
_STEMMED = re.compile(rb"(.*?)([A-Za-z]*)\xfd(.*)", re.DOTALL)


def templates_for(values: list[bytes], known: list[bytes], *, first: bool) -> dict[bytes, bytes]:
    """A segment with one wildcard for each of `values`, reusing the `known` ones that fit."""
    templates: dict[bytes, bytes] = {}
    for template in sorted(known, key=len)[-64:]:
        start, _, end = template.partition(OPEN)
        if (start or end) and OPEN not in end:
            fitting = (v for v in values if v.startswith(start) and v[len(start) :].endswith(end))
            templates.update(dict.fromkeys(fitting, template))
    for start, rests in _by_prefix([v for v in values if v not in templates], first).items():
        for end, middles in _by_prefix([rest[::-1] for rest in rests], False).items():
            template = start + OPEN + end[::-1]
            templates.update({start + (end + middle)[::-1]: template for middle in middles})
    return templates


def _by_prefix(values: list[bytes], first: bool) -> dict[bytes, list[bytes]]:
    """The remainders of `values`, under the whole words that many of them start with."""
    found: dict[bytes, list[bytes]] = {}
    pending = [(b"", values)]
    while pending:
        prefix, rests = pending.pop()
        by_head: dict[bytes, list[bytes]] = defaultdict(list)
        for rest in rests:
            match = _HEAD.match(rest)
            by_head[match[0] if match else b""].append(rest)
        top = first and not prefix  # where unrelated kinds of key meet
        least = max(4, len(rests) * (0.002 if top else 0.02))
        heads = {head for head, members in by_head.items() if head and len(members) >= least}
        # Slugs and sentences have favourite first words too, so expect fewer before a hyphen.
        most = 40 if top else 4 if any(head.endswith((b"-", b" ")) for head in heads) else 16
        covered = sum(len(by_head[head]) for head in heads)
        if len(heads) > most or (not top and covered < 0.8 * len(rests)):
            heads = set()
        for head, members in by_head.items():
            if head in heads:
                pending.append((prefix + head, [member[len(head) :] for member in members]))
            else:
                found.setdefault(prefix, []).extend(members)
    return found


def resolve_numbers(segments: Collection[bytes]) -> dict[bytes, bytes]:
    """`tenant1` is `tenant*` beside several like it, or beside `tenant10`."""
    general = {
        segment: NUMBERED_NAME.sub(lambda m: m[0] if is_term(m[0]) else m[1] + ID, segment)
        for segment in segments
    }
    counts = Counter(general.values())
    return {
        segment: name
        for segment, name in general.items()
        if name != segment
        and (counts[name] >= 3 or name in general or name.replace(ID, STEM) in general)
    }


def resolve_stems(keys_by_segment: Mapping[bytes, int]) -> dict[bytes, bytes]:
    """Keep the letters before an id where many ids share them, and drop them elsewhere."""
    frames: dict[tuple[bytes, bytes], dict[bytes, bytes]] = defaultdict(dict)
    for segment in keys_by_segment:
        if STEM in segment and (match := _STEMMED.fullmatch(segment)):
            frames[drop_stems(match[1]), drop_stems(match[3])][segment] = match[2]
    names = {}
    for (before, after), stems in frames.items():
        keys: Counter[bytes] = Counter()
        spellings: Counter[bytes] = Counter()
        for segment, stem in stems.items():
            for length in range(min(3, len(stem)), len(stem) + 1):
                keys[stem[:length]] += keys_by_segment[segment]
                spellings[stem[:length]] += 1
        total = keys_by_segment.get(before + ID + after, 0) + sum(
            map(keys_by_segment.__getitem__, stems)
        )
        for segment, stem in stems.items():
            start = stem[:3]
            share = keys[start] / max(total, 1)
            common = keys[start] >= 8 and share >= (0.005 if spellings[start] >= 8 else 0.05)
            prefixes = [stem[:length] for length in range(len(stem), len(start) - 1, -1)]
            kept = [
                prefix
                for prefix in prefixes
                if before + prefix + ID + after in keys_by_segment
                or (common and keys[prefix] >= 0.2 * keys[start])
            ]
            names[segment] = before + kept[0] + ID + after if kept else drop_stems(segment)
    return names
