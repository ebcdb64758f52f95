"""Small agents for tests, and a handle that drives one through the API.

The router answers a ticket such as "billing 7" with its first word, if `topics.txt` lists that word. So a patch
that lists a new topic fixes every complaint about it, and one that forgets a topic breaks ordinary cases.
A folder here is a dict from path to text.
"""

import json
import tomllib
import uuid
from dataclasses import dataclass

from strop.client.api import Api
from strop.core.agent.snapshot import File
from tests.helpers.stack import wait_until

TOPICS = ("billing", "shipping", "account", "returns")
NEVER = 10**9  # as `trigger.failures`: cycles start only when the test asks

ROUTER = """\
from pathlib import Path

TOPICS = Path("topics.txt").read_text().split()


def answer(ticket):
    topic = ticket.split()[0]
    return topic if topic in TOPICS else "unknown"
"""

LEARNER = """\
import json, sys
from pathlib import Path

known = Path("topics.txt").read_text().split()
missed = {failure["expected"] for failure in json.load(sys.stdin)["failures"]} - {None, *known}
Path("topics.txt").write_text("".join(f"{topic}\\n" for topic in [*known, *sorted(missed)]))
print("list the topics that were missed")
"""


def unique_name():
    return f"agent-{uuid.uuid4().hex[:10]}"


def toml(manifest):
    """Keys set to None are left out."""

    def lines(table):
        plain = {key: value for key, value in table.items() if value is not None and not isinstance(value, dict)}
        return [f"{json.dumps(key)} = {json.dumps(value)}" for key, value in plain.items()]

    tables = [[f"[{name}]", *lines(table)] for name, table in manifest.items() if isinstance(table, dict)]
    for name, table in manifest.items():
        inner = table.items() if isinstance(table, dict) else ()
        tables += [[f"[{name}.{json.dumps(key)}]", *lines(value)] for key, value in inner if isinstance(value, dict)]
    return "".join(f"{line}\n" for part in (lines(manifest), *tables) for line in part)


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def topics(*added, without=()):
    """An edit to the router."""
    return {"topics.txt": "".join(f"{topic}\n" for topic in (*TOPICS, *added) if topic not in without)}


def tickets(topic, count, start=0):
    """Cases. The same inputs always fall on the same sides of the split."""
    return [{"input": f"{topic} {number}", "expected": topic} for number in range(start, start + count)]


def complaints(topic, count=40, start=0):
    """Corrections. Forty leave enough held out for a verdict of `better`."""
    return [{"id": case["input"], "output": "unknown", **case} for case in tickets(topic, count, start)]


def suite(per_topic=25):
    return [case for topic in TOPICS for case in tickets(topic, per_topic)]


def router(files=None, **manifest):
    """A folder with a new name. `files` and `manifest` override the defaults; a table is merged key by key."""
    defaults = {
        "name": unique_name(),
        "entry": "agent.py:answer",
        "cases": "cases.jsonl",
        "may_change": {"topics.txt": "rules"},
        "trigger": {"failures": NEVER},
        "propose": {"command": ["python", "learn.py"]},
        "publish": {"cooldown": "0s"},
        "rollout": {"stages": []},
        "trial": {"concurrency": 1},
    }
    for key, value in manifest.items():
        defaults[key] = defaults.get(key, {}) | value if isinstance(value, dict) else value
    folder = {"strop.toml": toml(defaults), "agent.py": ROUTER, "learn.py": LEARNER, "cases.jsonl": jsonl(suite())}
    return folder | topics() | (files or {})


def packed(folder):
    return {path: File(text.encode()) for path, text in folder.items()}


def write(folder, path):
    for name, text in folder.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return path


def add_problem(stack, agent, number, summary, cases=None, **fields):
    body = {"id": number, "summary": summary, "severity": "fatal", "examples": [*(cases or {})], **fields}
    query = "insert into problems (workspace, agent, id, body, cases) values ($1, $2, $3, $4, $5)"
    query += " on conflict do nothing"
    stack.sql(query, agent.workspace, agent.name, number, json.dumps(body), json.dumps(cases or {}))


@dataclass
class Agent:
    api: Api
    name: str
    folder: dict[str, str]  # as it was first registered
    workspace: str = "default"

    @classmethod
    def register(cls, api, folder, workspace="default"):
        assert api.register(packed(folder))["version"] == 1
        return cls(api, tomllib.loads(folder["strop.toml"])["name"], folder, workspace)

    @property
    def workflow_id(self):
        return f"strop/{self.workspace}/{self.name}"

    def edit(self, edits, **options):
        """Register the first folder again, with these edits."""
        return self.api.register(packed(self.folder | edits), **options)

    def send(self, items):
        return self.api.send_feedback(self.name, items)

    def send_runs(self, runs):
        return self.api.send_runs(self.name, runs)

    def ask(self, action, **options):
        return self.api.ask(self.name, action, **options)

    def start_cycle(self, edits=None):
        """Return the cycle's number. With edits to the first folder, they are the proposal."""
        return self.api.improve(self.name, None if edits is None else packed(self.folder | edits))["cycle"]

    def improve(self, edits=None):
        """Run a cycle, and return it once it is published, dropped or waiting."""
        self.rest()
        number = self.start_cycle(edits)
        self.rest()
        return self.cycle(number)

    def cycle(self, number):
        return self.api.cycle(self.name, number)

    def status(self):
        return self.api.status(self.name)

    def rest(self):
        """Wait until all that was sent has had its effect, and return the status."""
        return self.wait_for(busy=False)

    def wait_for(self, seconds=180, **fields):
        """Wait for a status with these fields, and return it."""
        last = {}

        def reached():
            last.update(self.status())
            return fields.items() <= last.items()

        try:
            wait_until(reached, seconds)
        except AssertionError:
            raise AssertionError(f"{fields} never came. The last status: {last}") from None
        return last

    def versions(self):
        return self.api.versions(self.name)

    def files(self, version=None):
        return {path: file.text for path, file in self.api.files(self.name, version)[1].items()}

    def report(self, **which):
        return self.api.report(self.name, **which)

    def log(self, event=None):
        return [entry for entry in self.api.log(self.name) if event in (None, entry["event"])]
