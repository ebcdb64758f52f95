"""Turning writes to watched files into feedback.

Files are compared with the stamps in PostgreSQL, a few times a second. That takes no inotify watch, works on network
and container mounts, and makes a rename, a new file and a write during an outage all the same case. A file's stamp
moves in the transaction that stores its feedback, so a crash neither loses a write nor repeats one.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field

from strop.core.feedback import writes
from strop.core.feedback.items import Feedback
from strop.core.text import decode
from strop.errors import InputError
from strop.server import watched_files
from strop.server.conductor import Conductor
from strop.store import agents, intake, tallies, watches
from strop.store.database import Pool, transaction

BETWEEN_SCANS = 0.2
BATCH_BYTES = 16 * 2**20

log = logging.getLogger("strop")


@dataclass
class News:
    items: list[Feedback] = field(default_factory=list)
    seen: dict[str, str] = field(default_factory=dict)
    gone: list[str] = field(default_factory=list)
    problem: str | None = None


class Lookout:
    """One watch, and those of its files that have changed but may not be whole yet."""

    def __init__(self, watch: watches.Watch) -> None:
        self.watch = watch
        self.problem: str | None = None  # the last one stored
        self._changed: dict[str, tuple[str, float]] = {}  # the new stamp, and since when it has held

    def look(self, now: float) -> News:
        try:
            found = watched_files.scan(self.watch.path)
        except InputError as error:
            return News(problem=None if str(error) == self.problem else str(error))
        seen, before = self.watch.seen, self._changed
        self._changed = {
            path: before[path] if path in before and before[path][0] == stamp else (stamp, now)
            for path, stamp in found.items()
            if seen.get(path) != stamp
        }
        # A folder that is empty or missing may only be unmounted, and its files are not new when it comes back.
        news, size = News(gone=[path for path in seen if path not in found] if found else []), 0
        for path, (stamp, since) in sorted(self._changed.items()):
            if now - since >= writes.SETTLE and size < BATCH_BYTES:
                size += _take(path, stamp, news, patient=now - since < writes.PATIENCE)
        return news


def _take(path: str, stamp: str, news: News, *, patient: bool) -> int:
    """Add the write to `news` if it is whole. Return the bytes kept."""
    size = 0
    try:
        content = watched_files.read(path)
        if content.stamp != stamp or (patient and content.open_for_writing):
            return 0
        text = decode(content.data, path)
        if patient and writes.looks_cut_short(text):
            return 0
        if text.strip():
            item, problem = writes.as_feedback(path, content.modified_ns, text)
            news.items.append(item)
            news.problem, size = problem or news.problem, len(content.data)
    except InputError as error:
        news.problem = str(error)
        if patient:  # it may end in half a character, or be about to get its permissions
            return 0
    news.seen[path] = stamp
    return size


class Watcher:
    def __init__(self) -> None:
        self._stale = asyncio.Event()
        self._stale.set()
        self._lookouts: dict[int, Lookout] = {}

    def watches_changed(self) -> None:
        self._stale.set()

    async def keep_watching(self, pool: Pool, conductor: Conductor) -> None:
        while True:
            try:
                if self._stale.is_set():
                    self._stale.clear()
                    known = self._lookouts
                    self._lookouts = {w.id: known.get(w.id) or Lookout(w) for w in await watches.every(pool)}
                found, cost = await asyncio.to_thread(self._look)
                for lookout, news in found:
                    if news.seen or news.gone or news.problem not in (None, lookout.problem):
                        await self._store(pool, lookout, news)
                        conductor.outbox_filled()
            except Exception as error:  # PostgreSQL may be restarting, and the files are still there
                log.warning("Could not take in watched files, and will try again: %s", error)
                self._stale.set()
                await asyncio.sleep(1)
                continue
            # However many files there are, looking takes a fifth of a core at most. With no watch it takes nothing.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stale.wait(), max(BETWEEN_SCANS, 4 * cost) if self._lookouts else None)

    def _look(self) -> tuple[list[tuple[Lookout, News]], float]:
        start = time.thread_time()
        found = [(lookout, lookout.look(time.monotonic())) for lookout in self._lookouts.values()]
        return found, time.thread_time() - start

    async def _store(self, pool: Pool, lookout: Lookout, news: News) -> None:
        watch = lookout.watch
        async with transaction(pool) as db:
            if not await watches.hold(db, watch.id):
                self._stale.set()
                return
            added = await intake.add_feedback(db, watch.ref, news.items, (await agents.standing(db, watch.ref)).live)
            await watches.advance(db, watch.id, news.seen, news.gone, added, news.problem)
            if added:
                await intake.request_wake(db, watch.ref)
                await tallies.add(db, watch.ref, {tallies.FEEDBACK: added})
        watch.seen.update(news.seen)
        for path in news.gone:
            del watch.seen[path]
        lookout.problem = news.problem
