"""A file in a browser's text box and back. The box knows one kind of line ending, and files have three."""

import codecs
import re
from collections import Counter

from strop.core.agent.snapshot import File

LARGEST = 256 * 2**10
_ENDING = re.compile(r"(\r\n|\r|\n)")


def as_typed(file: File) -> str | None:
    """None for a file that a text box cannot hold without harm."""
    if len(file.content) > LARGEST or file.binary:
        return None
    try:
        return _ENDING.sub("\n", file.content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return None


def edited(file: File, typed: str) -> File:
    """The file with this text. It keeps its mode, its byte order mark, its line endings and its way of ending."""
    typed = _ENDING.sub("\n", typed)
    if typed == as_typed(file):
        return file
    pieces = _ENDING.split(file.text)
    lines, endings = pieces[::2], pieces[1::2]
    if typed and file.text:
        typed = typed.removesuffix("\n") + ("" if lines[-1] else "\n")
    usual = Counter(endings).most_common(1)[0][0] if endings else "\n"
    own: dict[str, list[str]] = {}
    for line, ending in reversed(list(zip(lines, endings, strict=False))):
        own.setdefault(line, []).append(ending)
    *whole, last = typed.split("\n")
    text = "".join(line + (own[line].pop() if own.get(line) else usual) for line in whole) + last
    mark = codecs.BOM_UTF8 if file.content.startswith(codecs.BOM_UTF8) else b""
    return File(mark + text.encode(errors="replace"), file.executable)
