"""The in-process tier's hit rate beside LRU's, on traces of big-endian 32-bit keys, packed by xz.

Run: python -m benchmarks.tier FILE...
"""

import lzma
import struct
import sys
from collections import OrderedDict
from pathlib import Path

from cachectl.client.storage.replacement import Arc


def lru(keys, capacity):
    held, hits = OrderedDict(), 0
    for key in keys:
        hits += key in held
        held[key] = None
        held.move_to_end(key)
        if len(held) > capacity:
            held.popitem(last=False)
    return hits / len(keys)


def ours(keys, capacity):
    arc, held, hits = Arc(capacity), set(), 0
    for key in keys:
        if key in held:
            hits += 1
            arc.hits.append(key)
        else:
            held.difference_update(arc.admit(key, 1))
            held.add(key)
    return hits / len(keys)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        keys = [key for (key,) in struct.iter_unpack(">I", lzma.decompress(path.read_bytes()))]
        for share in (0.02, 0.1):
            capacity = int(len(set(keys)) * share)
            rates = f"LRU {lru(keys, capacity):.4f}, cachectl {ours(keys, capacity):.4f}"
            print(f"{path.name}, room for {share:.0%} of its keys: {rates}")
