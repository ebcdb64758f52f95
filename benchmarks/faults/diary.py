"""What the workers did, in a file that they append to and that outlives them."""

from collections import Counter, defaultdict

SERVED, BEFORE, AFTER, DONE = "served", "before", "after", "done"


class Diary:
    def __init__(self, path):
        self.path = path
        self.counts = defaultdict(Counter)  # by what happened, and then by activity
        self._read = 0
        path.touch()

    def note(self, what, name):
        with self.path.open("a") as file:
            file.write(f"{what} {name}\n")

    def catch_up(self):
        with self.path.open("rb") as file:
            file.seek(self._read)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._read += len(whole + newline)
        for line in whole.decode().splitlines():
            what, name = line.split()
            self.counts[what][name] += 1

    def total(self, what):
        self.catch_up()
        return self.counts[what].total()

    def has_tried(self, name):
        self.catch_up()
        return bool(self.counts[BEFORE][name])

    def unreached(self):
        """The activities that have not yet failed both before and after their side effect."""
        self.catch_up()
        return sorted(name for name in self.counts[SERVED] if not all(self.counts[at][name] for at in (BEFORE, AFTER)))
