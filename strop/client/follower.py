"""Keeping an agent's routing current, in the background. Standard library only."""

import json
import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from strop.client.link import Link
from strop.client.trouble import Trouble
from strop.client.versions import Shelf, Version
from strop.core.roll_out.assignment import Routing

FIRST_RETRY = 0.1
LONGEST_RETRY = 1.0


class Served(NamedTuple):
    """A routing with its versions on disk. It is swapped whole, so a run needs no lock to read it."""

    routing: Routing
    versions: dict[int, Version]


class Follower:
    def __init__(self, link: Link, folder: Path, trouble: Trouble) -> None:
        self.served: Served | None = None
        self._link, self._trouble = link, trouble
        self._shelf, self._file = Shelf(folder / "versions"), folder / "routing.json"
        self._answer: Any = None
        with suppress(Exception):  # what cannot be trusted is as good as absent
            self._adopt(json.loads(self._file.read_bytes()), download=False)
        self._saved = self._answer

    def start(self) -> None:
        """Also in a forked child, whose parent's thread is gone and may have held any lock."""
        self.asked = threading.Event()  # Strop has answered once, or failed to
        self._stopped = threading.Event()
        threading.Thread(target=self._follow, name="strop-routing", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._link.hang_up()

    def _follow(self) -> None:
        after, pause = None, FIRST_RETRY
        while not self._stopped.is_set():
            try:
                answer = self._link.routing(after)
                if self._stopped.is_set():
                    return
                self._adopt(answer, download=True)
                self._remember(answer)
                after, pause = answer["revision"], FIRST_RETRY
                self.asked.set()
            except Exception as error:
                if not self._stopped.is_set():
                    self._trouble("keeps its last routing" if self.served else "has no routing yet", error)
                self.asked.set()
                self._stopped.wait(pause)
                # What answers next may have other records under the same revision.
                after, pause = None, min(pause * 2, LONGEST_RETRY)

    def _adopt(self, answer: Any, *, download: bool) -> None:
        routing = Routing(*(answer[field] for field in Routing._fields))
        fetch = self._link.download if download else None
        numbers = {routing.live, routing.stable}
        versions = {number: self._shelf.get(number, answer["versions"][str(number)], fetch) for number in numbers}
        if answer != self._answer:  # or else keep the texts that have been read
            self.served, self._answer = Served(routing, versions), answer

    def _remember(self, answer: Any) -> None:
        if answer == self._saved:
            return
        draft = self._file.with_name(f".{os.urandom(8).hex()}")
        try:
            draft.write_text(json.dumps(answer))
            draft.replace(self._file)
            self._saved = answer
        except OSError as error:
            self._trouble("could not save its routing", error)
            draft.unlink(missing_ok=True)
        self._shelf.prune()
