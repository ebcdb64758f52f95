"""The agent that `strop init` writes."""

import re
from importlib import resources

from strop.core.agent.snapshot import File


def starter(folder_name: str) -> tuple[str, dict[str, File]]:
    """The agent's name, made from its folder's, and its files."""
    name = re.sub(r"[^A-Za-z0-9._-]+", "-", folder_name).strip("._-")[:64] or "my-agent"
    sources = (resources.files(__name__) / "files").iterdir()
    return name, {
        source.name: File(source.read_bytes().replace(b"my-agent", name.encode()))
        for source in sources
        if source.is_file()
    }
