"""Results as a CSV file that is safe to open in a spreadsheet."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..files import write_output

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """The columns are all the rows' keys, in the order in which they first appear."""
    header = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    if header:
        lines: list[Sequence[Any]] = [header, *([row.get(key) for key in header] for row in rows)]
        csv.writer(text).writerows(map(_cell, line) for line in lines)
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    data = text.getvalue().encode("utf-8-sig", errors="backslashreplace")
    # Renaming would replace a device or a pipe.
    write_output(path, data, Path.is_file, f"cannot write {path}: it is not a regular file")


def _cell(value: Any) -> str:
    text = _text(value)
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return f"'{text}" if text.startswith(_FORMULA_STARTS) and not is_number else text


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "; ".join(map(_text, value))
    return "" if value is None else str(value)
