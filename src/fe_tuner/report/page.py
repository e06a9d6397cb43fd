"""Puts the data, the script and the style into one file."""

import base64
import hashlib
import json
import os
import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from .. import __version__
from ..cache.files import atomic_write
from ..errors import ArgumentError

_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype\s+html|html)[\s>]", re.IGNORECASE)


def render(data: dict[str, Any]) -> str:
    template, script, style = (
        files(__package__).joinpath(name).read_text("utf-8") for name in ("page.html", "page.js", "page.css")
    )
    return Template(template).substitute(
        version=__version__,
        script=script,
        style=style,
        script_hash=_hash(script),
        style_hash=_hash(style),
        # Users' text enters only here. With no "<" left, it cannot end the element that holds it.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def write_page(path: Path, data: dict[str, Any]) -> None:
    target, page = Path(os.path.realpath(path)), render(data).encode()  # a link stays a link
    try:
        if target.exists() and not _is_page(target):
            raise ArgumentError(f"{path} exists and is not an HTML page, so it is left alone; name another output")
        with atomic_write(target) as file:
            file.write(page)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from error


def _is_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return bool(_HTML_START.match(file.read(1024)))
