"""Scores and the runs that they name, which come in any order and may be too many for memory."""

import json
import sqlite3
from collections.abc import Iterator

from strop.core.feedback.importing.vendors import Entry, Row


class Join:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")  # a temporary file, which SQLite deletes
        self._db.executescript(
            "create table runs (id text primary key, body text); create table scores (run text, body text)"
        )
        self.runs = 0

    def add(self, entry: Entry, where: str) -> None:
        run = json.dumps(str(entry.fields.get("run")))
        if entry.role == "run":
            self.runs += 1
            self._db.execute("insert or replace into runs values (?, ?)", (run, json.dumps(entry.fields)))
        else:
            self._db.execute("insert into scores values (?, ?)", (run, json.dumps([where, entry.fields])))

    def scores(self) -> Iterator[tuple[str, Row]]:
        """Each score and its place in the file, with what its run adds."""
        query = "select s.body, r.body from scores s left join runs r on r.id = s.run order by s.rowid"
        for score, run in self._db.execute(query):
            where, fields = json.loads(score)
            yield where, json.loads(run or "{}") | fields

    def close(self) -> None:
        self._db.close()
