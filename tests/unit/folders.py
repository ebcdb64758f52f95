"""Agents' folders as values."""

from strop.core.agent.manifest import parse_manifest
from strop.core.agent.snapshot import File

BASE = 'name = "router"\nentry = "agent.py:answer"\n'


def manifest(rest='[may_change]\n"examples.jsonl" = "examples"', top=""):
    return parse_manifest(f"{BASE}{top}\n{rest}".encode())


def files(texts):
    return {path: text if isinstance(text, File) else File(text.encode()) for path, text in texts.items()}
