"""One file's change as a value."""

from strop.core.agent.patch import Change
from strop.core.agent.snapshot import File


def change(path, before, after):
    return Change(path, *(None if text is None else File(text.encode()) for text in (before, after)))
