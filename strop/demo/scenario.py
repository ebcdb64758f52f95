"""The demo's temporary home, and its scenario: it plays the application, the support team and the owner."""

import json
import os
import runpy
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from strop.client.agent import Agent
from strop.client.api import Api
from strop.client.run import Run
from strop.core.agent.snapshot import File, Files
from strop.core.values import Json, counted
from strop.demo.tickets import Ticket, Tickets
from strop.errors import StropError
from strop.folders import write_folder
from strop.home import Home
from strop.workers.embedded import control

_ELSEWHERE = ("STROP_URL", "STROP_TOKEN", "STROP_WORKSPACE", "STROP_DATABASE_URL", "TEMPORAL_")
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Answer = Callable[[str], str]

_READS_ALL = b"CHARACTERS_READ = 2000"

Say = Callable[[str], None]
Spinner = Callable[[str], AbstractContextManager[Say]]
Served = list[tuple[Ticket, Run]]

AGENT = "router"
FOLLOWED = 1  # the problem whose story is told: the largest of the first diagnosis
GROWTH = 2.5  # accuracy rises with the logarithm of the examples, so equal waves would soon show no gain
LEAST_WAVE = 200  # fewer hold too few right answers for the gate to reach a verdict
LEAST_PER_QUEUE = 6
MOST_AFTER_EDIT = 100
AT_A_TIME = 100  # tickets between two looks at a rollout
RATED_AT_A_TIME = 60
AFTER_EDIT_IDS = 10**9
POLL_SECONDS = 0.2
PATIENCE_SECONDS = 600


@contextmanager
def temporary_home() -> Iterator[Home]:
    """A running home. It is stopped and removed however the block ends."""
    with ExitStack() as stack:
        for name in [name for name in os.environ if name.startswith(_ELSEWHERE)]:
            stack.callback(os.environ.__setitem__, name, os.environ.pop(name))
        for ending in _ENDINGS:
            stack.callback(signal.signal, ending, signal.getsignal(ending))
        _on_endings(_unwind)
        home = Home(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="strop-demo-"))))
        stack.callback(control.down, home)
        stack.callback(_on_endings, signal.SIG_IGN)  # a second Ctrl-C must not cut the tidying short
        control.up(home, 0, tied=True)
        yield home


def serving(home: Home, agent: str) -> Agent:
    """The SDK on this home. It sends when flushed, so that no cycle starts on half a wave."""
    url, token = json.loads(home.address_file.read_text())["url"], home.token_file.read_text()
    return Agent(agent, url=url, token=token, directory=home.path / "application", interval=86_400)


def _on_endings(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for ending in _ENDINGS:
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under `nohup`
            signal.signal(ending, handler)


def _unwind(ending: int, _frame: object) -> None:
    sys.exit(128 + ending)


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


@dataclass(frozen=True)
class Outcome:
    accuracy_before: float
    accuracy_after: float
    published: int
    reverted: int
    live_version: int
    tickets: int
    test_tickets: int
    tickets_touched: int  # by the harmful edit


def waves(stream: Sequence[Ticket], queues: int) -> list[Sequence[Ticket]]:
    """The stream in growing parts, and a small last one that meets the owner's edit."""
    ends = [len(stream) - min(len(stream) // 12 + 1, MOST_AFTER_EDIT), len(stream)]
    while ends[0] / GROWTH >= max(LEAST_WAVE, LEAST_PER_QUEUE * queues):
        ends.insert(0, round(ends[0] / GROWTH))
    return [stream[start:end] for start, end in pairwise([0, *ends])]


class Scenario:
    def __init__(self, api: Api, home: Home, tickets: Tickets, say: Say, working: Spinner) -> None:
        self._api, self._home, self._tickets = api, home, tickets
        self._say, self._working = say, working
        self._seen: list[Ticket] = []
        self._runs = self._repeats = self._sent = 0
        self._last_entry = 0
        self._report_shown = False

    def play(self, once_registered: Callable[[], None] | None = None) -> Outcome:
        tickets = self._tickets
        self._say(f"\nThe owner registers a router that knows only the names of {len(tickets.queues)} queues.")
        self._api.register(first_version(tickets.queues))
        self._follow()
        if once_registered:
            once_registered()
        before = self._measure()

        *learning, after_edit = waves(tickets.stream, len(tickets.queues))
        with serving(self._home, AGENT) as self._router:
            for number, wave in enumerate(learning, 1):
                self._say(f"\nWave {number} of {len(learning)}: {counted(len(wave), 'ticket')}.")
                self._serve(wave)
            if self._is_rolling_out():
                self._say("\nThe waves are over. Earlier tickets come round again as further traffic, unrated.")
                self._roll_out(iter(()))
            touched = self._meet_harmful_edit(after_edit)

        self._say("")
        self._tell_problems()
        versions = self._api.versions(AGENT)
        return Outcome(
            accuracy_before=before,
            accuracy_after=self._measure(),
            published=sum(version["origin"] == "cycle" for version in versions),
            reverted=sum(version["reverted"] for version in versions),
            live_version=self._api.routing(AGENT)["live"],
            tickets=len(tickets.stream),
            test_tickets=len(tickets.unseen),
            tickets_touched=touched,
        )

    def _tell_problems(self) -> None:
        if statuses := Counter(problem["status"] for problem in self._api.problems(AGENT)):
            counts = ", ".join(f"{count} {status}" for status, count in statuses.most_common())
            self._say(f"`strop problems {AGENT}` lists {counted(statuses.total(), 'problem')}: {counts}.")

    def _measure(self) -> float:
        """These tickets and their answers never reach Strop."""
        unseen = self._tickets.unseen
        version, files = self._api.files(AGENT)
        with (
            self._working(f"v{version} is routing the test tickets"),
            TemporaryDirectory(dir=self._home.path) as folder,
        ):
            answer = start(files, Path(folder))
            accuracy = sum(answer(ticket.text) == ticket.queue for ticket in unseen) / len(unseen)
        self._say(f"  v{version} routes {accuracy:.1%} of {counted(len(unseen), 'test ticket')} rightly.")
        return accuracy

    def _serve(self, wave: Sequence[Ticket]) -> None:
        """A wave's first tickets carry the last publish through its stages. The team rates them all at the end."""
        fresh, repeats = iter(wave), self._repeats
        served = self._roll_out(fresh)
        if self._repeats > repeats:
            self._say(f"  To fill the stages, {counted(self._repeats - repeats, 'earlier ticket')} came round again.")
        served += self._route(list(fresh))
        self._seen += wave
        right = sum(run.output == ticket.queue for ticket, run in served)
        counts = Counter(run.version or 0 for _, run in served)
        shares = ", ".join(f"v{version} routes {count:,}" for version, count in sorted(counts.items()))
        self._say(f"  {shares}. The team confirms {right:,} and corrects {len(wave) - right:,}.")
        cycles = self._api.status(AGENT)["cycles"]
        self._rate(served)
        if self._api.status(AGENT)["cycles"] == cycles and right < len(wave):
            self._say("  That is too few failures for the trigger, so the owner asks for a cycle.")
            self._api.improve(AGENT)
            self._follow()

    def _roll_out(self, fresh: Iterator[Ticket]) -> Served:
        """Keep traffic coming until the live version is stable. Return the runs of the fresh tickets."""
        served: Served = []
        while self._is_rolling_out():
            served += self._route(part := list(islice(fresh, AT_A_TIME)))
            self._route(self._again(AT_A_TIME - len(part)))
            self._flush()
            time.sleep(POLL_SECONDS)
            self._follow()
        return served

    def _meet_harmful_edit(self, tickets: Sequence[Ticket]) -> int:
        """Return how many tickets the edit routed."""
        edited, edit = harmful_edit(self._api.files(AGENT)[1], self._tickets.stream)
        self._say(f"\nTo save time, the owner has the router {edit}, and registers that.")
        version = self._api.register(edited)["version"]
        self._follow()
        self._say(
            f"\nAnother {counted(len(tickets), 'ticket')}, then earlier ones again. The team rates them as they come."
        )
        # Run ids pick the version. Starting them afresh makes this part the same however long the rest took.
        fresh, self._runs, self._repeats = iter(tickets), AFTER_EDIT_IDS, 0
        served: Served = []
        widest = 0
        while self._is_rolling_out() and (routing := self._router.routing) and routing.live == version:
            widest = routing.share
            part = list(islice(fresh, RATED_AT_A_TIME))
            routed = self._route(part + self._again(RATED_AT_A_TIME - len(part)))
            served += routed
            self._rate(routed)
        touched = sum(run.version == version for _, run in served)
        self._say(
            f"  v{version} touched {touched:,} of {counted(len(served), 'ticket')}, on {widest}% of traffic at most."
        )
        self._route(list(fresh))
        self._flush()
        return touched

    def _again(self, count: int) -> list[Ticket]:
        self._repeats += count
        return [self._seen[place % len(self._seen)] for place in range(self._repeats - count, self._repeats)]

    def _is_rolling_out(self) -> bool:
        """The story outruns real traffic, so it also waits here for the application to hear of a change."""
        now, deadline = self._api.routing(AGENT), time.monotonic() + PATIENCE_SECONDS
        while not (routing := self._router.routing) or routing.revision < now["revision"]:
            if time.monotonic() > deadline:
                raise StropError("The application never got the router's routing.")
            time.sleep(0.01)
        return routing.live != routing.stable

    def _route(self, tickets: Sequence[Ticket]) -> Served:
        served = []
        with self._working("Routing tickets") as progress:
            for done, ticket in enumerate(tickets):
                if done % 100 == 99:
                    progress(f"Routed {done + 1:,} of {len(tickets):,} tickets")
                self._runs += 1
                served.append((ticket, run := self._router.call(ticket.text, id=f"ticket-{self._runs}")))
                if run.error:
                    raise StropError(f"The router failed: {run.error}")
        return served

    def _rate(self, served: Served) -> None:
        for ticket, run in served:
            right = run.output == ticket.queue
            self._router.feedback(run.id, score=int(right), expected=None if right else ticket.queue, author="support")
        self._sent += len(served)
        self._flush()
        self._follow()

    def _flush(self) -> None:
        with self._working("Sending runs and feedback"):
            if not self._router.flush(PATIENCE_SECONDS):
                raise StropError("Strop did not take the runs and feedback.")

    def _follow(self) -> None:
        """Show the log as it grows, until Strop has done all that the feedback so far calls for."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            with self._working("Waiting for Strop") as progress:
                while True:
                    status = self._api.status(AGENT)  # before the log, so that no last entry is missed
                    entries = self._api.log(AGENT, after=self._last_entry)
                    if entries or self._settled(status):
                        break
                    if time.monotonic() > deadline:
                        cause = status.get("trouble") or status["detail"]
                        raise StropError(f"Nothing has happened for {PATIENCE_SECONDS // 60} minutes: {cause}")
                    progress(status["detail"])
                    time.sleep(POLL_SECONDS)
            if not entries:
                return
            for entry in entries:
                self._show(entry)
            self._last_entry, deadline = entries[-1]["seq"], time.monotonic() + PATIENCE_SECONDS

    def _show(self, entry: dict[str, Json]) -> None:
        """One report in full, and the course of one problem. More of either would bury the story."""
        lines = entry["text"].splitlines()
        if entry["event"].startswith("problem_") and not lines[0].startswith(f"problem {FOLLOWED} "):
            return
        if entry["event"] == "announced":
            in_full = bool(entry["cycle"]) and not self._report_shown
            self._report_shown |= in_full
            lines = [f"announcing v{entry['version']}", *(f"  {line}" for line in lines if in_full)]
        else:
            del lines[1:]
        for line in lines:
            self._say(f"  strop | {line}".rstrip())

    def _settled(self, status: dict[str, Json]) -> bool:
        about_to_publish = status["phase"] in ("improving", "cooling_down")
        return status["feedback_total"] >= self._sent and not status["busy"] and not about_to_publish
