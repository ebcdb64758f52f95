"""Limits on a sandbox as a whole, which rlimits cannot give and cgroups would need privileges for.

Rlimits bind one process at a time, and the one on process count does not bind root. So a thread looks at the
sandbox's processes and enforces the limits. Rlimits stand well behind it, for what happens between two looks.
"""

import os
import re
import resource
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from strop.core.agent.snapshot import MAX_FILE_BYTES, MAX_FILES, MAX_FOLDER_BYTES
from strop.sandbox.census import Descendants, Namespace, Portable
from strop.sandbox.jail import SCRATCH_MB, Launch, Limits
from strop.sandbox.scratch import measure

INTERVAL = 0.05
THREADS_PER_PROCESS = 8

_MOST_FILES = 4 * MAX_FILES
_OTHERS_GROWTH = 4096  # Threads that the user's other programs may add while a sandbox runs.


def out_of_memory(limits: Limits) -> str:
    return f"Needed more than {limits.memory_mb:,} MB of memory ([trial] memory_mb)."


class Watchdog:
    """Watches the sandbox whose first process is `pid`. Its thread calls `stop` with any breach."""

    def __init__(self, pid: int, launch: Launch, scratch: Path | None, stop: Callable[[str], None]) -> None:
        linux = sys.platform == "linux"
        self._census = Namespace(pid) if launch.walls.namespaces else Descendants(pid) if linux else Portable(pid)
        self._launch = launch
        self._scratch = scratch
        self._stop = stop
        self._done = threading.Event()
        if linux:
            _set_backstops(pid, launch)
        threading.Thread(target=self._watch, name="strop-watchdog", daemon=True).start()

    def close(self) -> None:
        self._done.set()

    def breach(self) -> str | None:
        """The limit on memory or processes that the sandbox is past just now."""
        limits, census = self._launch.limits, self._census
        pids = census.pids()
        if len(pids) > limits.processes:
            return f"Ran more than {limits.processes:,} processes at once ([trial] processes)."
        use = {pid: census.use(pid) for pid in pids}
        most = limits.processes * THREADS_PER_PROCESS
        if sum(threads for threads, _ in use.values()) > most:
            return f"Ran more than {most:,} threads at once ({THREADS_PER_PROCESS} times [trial] processes)."
        resident = {pid: size for pid, (_, size) in use.items()}
        allowed = limits.memory_mb << 20
        # Resident size is cheap to read, but counts libraries, and pages shared by a fork once per process.
        if sum(resident.values()) > allowed and sum(map(census.own_share, resident, resident.values())) > allowed:
            return out_of_memory(limits)
        return None

    def asleep(self) -> bool:
        """Whether the program has started, and none of its threads has a use for a processor."""
        pids = self._census.pids()
        return bool(pids) and all(map(self._census.asleep, pids))

    def _watch(self) -> None:
        while not self._done.wait(INTERVAL):
            if reason := self.breach() or (self._launch.limits.disk and self._overfull()):
                self._stop(reason)
                return

    def _overfull(self) -> str | None:
        """Stops a program from filling the disk. The slack in its folder is for temporary files."""
        if self._launch.view.writable:
            held_files, held_bytes = self._launch.held
            files, size = measure(self._launch.view.folder, held_files + _MOST_FILES)
            if files - held_files > _MOST_FILES or size - held_bytes > 2 * MAX_FOLDER_BYTES:
                return f"Put more than {_MOST_FILES:,} files or {2 * MAX_FOLDER_BYTES >> 20} MiB in its folder."
        if self._scratch:
            files, size = measure(self._scratch, _MOST_FILES)
            if files > _MOST_FILES or size > SCRATCH_MB << 20:
                return f"Put more than {_MOST_FILES:,} files or {SCRATCH_MB} MB in its scratch folder."
        return None


def _set_backstops(pid: int, launch: Launch) -> None:
    limits = launch.limits
    backstops = {
        resource.RLIMIT_CORE: 0,
        # This counts thread stacks and heap that was never touched, hence the slack.
        resource.RLIMIT_DATA: (2 * limits.memory_mb + 1024) << 20,
    }
    if limits.disk:
        # One byte over, so that a file cut short here is refused when it is read back.
        backstops[resource.RLIMIT_FSIZE] = MAX_FILE_BYTES + 1 if launch.view.writable else SCRATCH_MB << 20
    threads = limits.processes * THREADS_PER_PROCESS + 16
    # Without a user namespace, or on an older kernel, all of the user's threads count against this.
    if not launch.walls.namespaces or tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 14):
        threads += int(Path("/proc/loadavg").read_text().split()[3].partition("/")[2]) + _OTHERS_GROWTH
    backstops[resource.RLIMIT_NPROC] = threads
    for kind, value in backstops.items():
        hard = resource.getrlimit(kind)[1]
        lowest = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.prlimit(pid, kind, (lowest, lowest))
    with suppress(OSError):  # If the machine runs out of memory, the sandbox goes before the database.
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
