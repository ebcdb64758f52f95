"""An agent's tabs: how its pages are grouped, and which of them do not apply to it."""

from collections.abc import Collection
from dataclasses import dataclass

from strop.core.messages import Ref
from strop.core.propose import owner_rules
from strop.store import snapshots, summaries
from strop.store.database import Db

VERSIONS_KEPT = 1_024

# Each page by its path. A group's tab opens its first page.
GROUPS = {
    "Overview": {"": "Overview"},
    "Problems": {"problems": "Problems", "introspection": "Introspection"},
    "Review": {"review": "Review"},
    "Records": {"runs": "Runs", "rate": "Rate", "feedback": "Feedback", "cases": "Cases"},
    "History": {"cycles": "Cycles", "versions": "Versions", "lessons": "Lessons", "log": "Audit log"},
    "Guidance": {"tell": "Tell", "skills": "Skills"},
}

_lacking: dict[tuple[str, str], frozenset[str]] = {}  # by workspace and snapshot, which never changes


@dataclass(frozen=True)
class Tab:
    name: str
    pages: dict[str, str]

    @property
    def path(self) -> str:
        return next(iter(self.pages))


def shown(hidden: Collection[str], current: str | None) -> list[Tab]:
    """The page that is open always has its tab. A group of one page takes that page's name."""
    tabs = []
    for group, members in GROUPS.items():
        if pages := {path: name for path, name in members.items() if path not in hidden or path == current}:
            tabs.append(Tab(group if len(pages) > 1 else next(iter(pages.values())), pages))
    return tabs


async def hidden(db: Db, ref: Ref) -> frozenset[str]:
    """The paths of the pages that would have nothing to offer. It takes one query, once a version has been seen."""
    if not (found := await summaries.contents(db, ref)):
        return frozenset()
    name = (ref.workspace, found["snapshot"])
    if (lacking := _lacking.get(name)) is None:
        lacking = _lacking[name] = await _lacked_by(db, *name)
        if len(_lacking) > VERSIONS_KEPT:
            del _lacking[next(iter(_lacking))]
    return lacking if found["has_lessons"] else lacking | {"lessons"}


async def _lacked_by(db: Db, workspace: str, snapshot: str) -> frozenset[str]:
    manifest = await snapshots.manifest(db, workspace, snapshot)
    listing = await snapshots.listing(db, workspace, snapshot)
    kinds = {path: manifest.kind_of(path) for path in listing}
    read = {path: name for path, (name, _) in listing.items() if kinds[path] == "rules" or manifest.constants_in(path)}
    contents = await snapshots.contents(db, workspace, set(read.values()))
    books = owner_rules.rulebooks(manifest, {path: contents[name] for path, name in read.items()})
    applies = {"skills": "skill" in kinds.values(), "tell": bool(manifest.models and books)}
    return frozenset(path for path, does in applies.items() if not does)
