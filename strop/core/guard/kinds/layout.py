"""Writing one value into a JSON, YAML or TOML file without disturbing the text around it."""

import json
import re
from typing import TypeAlias

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.nodes import MappingNode, SequenceNode

from strop.core.guard.kinds.formats import Format
from strop.core.guard.kinds.text import Source
from strop.core.values import Json

Place: TypeAlias = tuple[str | int, ...]

_BETWEEN = re.compile(r"[\s,:]*")
_PLAIN = re.compile(r"[A-Za-z][\w./-]*(?: [\w./-]+)*")
# YAML 1.1, which PyYAML reads, takes all of these for something other than text.
_RESERVED = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_ANCHOR = re.compile(r"(?:&\S+\s+)?")


def write(source: Source, form: Format, place: Place, value: Json) -> Source:
    """Raises LookupError if the value is not written out at its place, or ValueError if it cannot be."""
    if form == "JSON":
        return source.spliced(*_json_span(source.text, place), json.dumps(value, ensure_ascii=False))
    return _write_yaml(source, place, value) if form == "YAML" else _write_toml(source, place, value)


def _json_span(text: str, place: Place) -> tuple[int, int]:
    decoder = json.JSONDecoder()

    def skip(at: int) -> int:
        found = _BETWEEN.match(text, at)
        return found.end() if found else at

    start = skip(0)
    for part in place:
        starts: dict[str | int, int] = {}  # of a repeated key the last counts, as it does for a parser
        in_object, at = text[start] == "{", skip(start + 1)
        while text[at] not in "]}":
            key, at = decoder.raw_decode(text, at) if in_object else (len(starts), at)
            starts[key] = skip(at)
            at = skip(decoder.raw_decode(text, starts[key])[1])
        start = starts[part]
    return start, decoder.raw_decode(text, start)[1]


def _write_yaml(source: Source, place: Place, value: Json) -> Source:
    documents = list(YAML(typ="safe", pure=True).compose_all(source.text))
    node = documents[0] if len(documents) == 1 else SequenceNode(None, documents)
    key = None
    for part in place:
        if isinstance(node, MappingNode):
            key, node = {str(pair[0].value): pair for pair in node.value}[str(part)]
        else:
            key, node = None, node.value[part]
    written = _as_yaml(value, getattr(node, "style", None))
    start, last = node.start_mark.index, node
    while isinstance(last, MappingNode | SequenceNode) and not last.flow_style:
        # A block's own end mark lies beyond the comments that follow it.
        last = last.value[-1][1] if isinstance(last, MappingNode) else last.value[-1]
    end = start + len(source.text[start : last.end_mark.index].rstrip())
    if key and (start == end or (last is not node and node.start_mark.column <= key.start_mark.column)):
        # An empty value has no place of its own, and only a block list may stand unindented under its key.
        colon = source.text.index(":", key.end_mark.index) + 1
        return source.spliced(colon, colon if start == end else end, f" {written}")
    if start == end:  # an empty item of a list
        return source.spliced(start, end, f" {written}")
    anchor = _ANCHOR.match(source.text, start, end)
    return source.spliced(anchor.end() if anchor else start, end, written)


def _as_yaml(value: Json, style: str | None) -> str:
    if isinstance(value, str) and not style and _PLAIN.fullmatch(value) and value.lower() not in _RESERVED:
        return value
    if isinstance(value, str) and style == "'" and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    written = json.dumps(value, ensure_ascii=False)
    # YAML 1.1 reads 1e-05 as text.
    return written.replace("e", ".0e") if isinstance(value, float) and "." not in written else written


def _write_toml(source: Source, place: Place, value: Json) -> Source:
    if value is None:
        raise ValueError("TOML has no null")
    document = tomlkit.parse(source.text)
    parent: Json = document
    for part in place[:-1]:
        parent = parent[part]
    parent[place[-1]] = value
    return Source(source.path, tomlkit.dumps(document), source.encoding, source.mark, source.executable)
