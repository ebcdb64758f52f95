"""The production side of the demo: the router's files, and a way to measure a version with no record."""

import json
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from strop.core.agent.snapshot import File, Files
from strop.demo.tickets import Ticket
from strop.folders import write_folder

Answer = Callable[[str], str]

_READS_ALL = b"CHARACTERS_READ = 2000"


def first_version(queues: Sequence[str]) -> dict[str, File]:
    """A router whose only examples are the names of the queues."""
    folder = Path(__file__).with_name("router")
    files = {name: File((folder / name).read_bytes()) for name in ("strop.toml", "agent.py")}
    rows = (json.dumps({"input": queue.replace("_", " "), "output": queue}) + "\n" for queue in queues)
    return files | {"examples.jsonl": File("".join(rows).encode())}


def harmful_edit(files: Files, tickets: Sequence[Ticket]) -> tuple[dict[str, File], str]:
    """A speed-up that an owner might well try, and what it does. It runs, so only its answers betray it."""
    length = max(int(median(len(ticket.text) for ticket in tickets)) // 4, 1)
    source = files["agent.py"].content.replace(_READS_ALL, b"CHARACTERS_READ = %d" % length)
    return {**files, "agent.py": File(source)}, f"read only the first {length} characters of each ticket"


def start(files: Files, folder: Path) -> Answer:
    """Check a version out and load its entry, out of Strop's sight."""
    write_folder(folder, files)
    answer: Answer = runpy.run_path(str(folder / "agent.py"))["answer"]
    return answer
