"""An index from a family of problems to their keys, so that finding a layer's other sizes reads no other entry.

It is text, with a line for each problem: the family, the key and the sizes. It is only a hint, and is made from the
entries whenever it is missing.
"""

import json
import re
from collections.abc import Callable, Iterable

from ..errors import CacheError
from ..ops.family import family_of

HEAD_BYTES = 16384  # of an entry, which hold its problem


def index_lines(paths: Iterable[str], read_head: Callable[[str], bytes]) -> str:
    """A line for each key among these entries' paths."""
    lines: dict[str, str] = {}
    for path in paths:
        if (key := path.split("/")[1]) not in lines:
            try:
                lines[key] = index_line(key, read_head(path))
            except (OSError, CacheError):
                continue
    return "".join(lines.values())


def index_line(key: str, entry: bytes) -> str:
    """The line for an entry, from its first bytes. One that has no family, or is damaged, gets the family "-"."""
    try:
        # A quote inside a string is escaped, so this key can only be the entry's own.
        text = entry[:HEAD_BYTES].partition(b', "problem": ')[2].decode()
        family, sizes = family_of(json.JSONDecoder().raw_decode(text)[0]) or ("-", [])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        family, sizes = "-", []
    return f"{family} {key} {' '.join(map(str, sizes))}\n"


def members(index: str, family: str) -> dict[str, list[int]]:
    """The sizes of each key in the family."""
    found = re.findall(rf"{family} ([0-9a-f]{{64}})((?: [1-9][0-9]{{0,18}})+)\n", index)
    return {key: list(map(int, sizes.split())) for key, sizes in found}
