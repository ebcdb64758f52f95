"""`strop demo`, as a user runs it."""

import json
import re
import signal
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx2
import psutil
import pytest

from strop.demo.scenario import waves
from strop.demo.tickets import Ticket
from tests.helpers.stack import Stack


@pytest.fixture
def temporary() -> Iterator[Path]:
    """Where the demo makes its home."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder).resolve()


@pytest.fixture
def user(tmp_path: Path, temporary: Path) -> Stack:
    """Someone whose settings lead to servers that are not there. The demo must not follow them."""
    names = ("STROP_URL", "STROP_TOKEN", "STROP_WORKSPACE", "STROP_DATABASE_URL", "TEMPORAL_ADDRESS")
    return Stack(tmp_path / "home", dict.fromkeys(names, "://not an address") | {"TMPDIR": str(temporary)})


def left_behind(folder: Path) -> list[object]:
    found: list[object] = list(folder.glob("strop-demo-*"))
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if Path(process.cwd()).is_relative_to(folder):
                found.append(process)
    return found


def test_the_router_learns_and_the_harmful_edit_is_reverted(user: Stack, temporary: Path) -> None:
    user.env["BROWSER"] = "true"
    with user.spawn("demo", "--json", "--open") as demo, httpx2.Client(follow_redirects=True, timeout=60) as browser:
        assert demo.stderr
        story = ""
        try:
            for line in demo.stderr:
                story += line
                if line.startswith("Look around:"):
                    assert "v3</a> was reverted" in browser.get(line.split()[-1]).text
                    break
        finally:
            demo.terminate()
        printed, _ = demo.communicate(timeout=120)
    assert demo.returncode == 0, story
    assert "Look around:" in story
    result = json.loads(printed)

    assert result["accuracy_before"] < 0.5
    assert result["accuracy_after"] > 0.65
    assert result["published"] >= 1
    assert result["reverted"] == 1
    assert re.search(r"(?s)problem 1 .* is open: cycle 1.*problem 1 .* is fixed in v2", story)
    assert "cycle 2" not in story
    told = re.search(r"touched (\d+) of (\d+) tickets, on (\d+)% of traffic at most", story)
    assert told
    assert 0 < result["tickets_touched"] == int(told[1]) < int(told[2]) / 2
    assert int(told[3]) <= 50
    assert left_behind(temporary) == []
    assert not user.home.exists()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_demo_leaves_nothing_behind(user: Stack, temporary: Path, ending: int) -> None:
    with user.spawn("demo") as demo:
        assert demo.stdout
        assert "model-written" in demo.stdout.readline()
        assert any(line.startswith("Wave 1") for line in demo.stdout)
        assert left_behind(temporary)
        demo.send_signal(ending)
        _, errors = demo.communicate(timeout=120)

    assert demo.returncode == 128 + ending
    assert "Traceback" not in errors
    assert left_behind(temporary) == []


def test_a_bad_file_is_refused_before_anything_starts(user: Stack, tmp_path: Path) -> None:
    (tmp_path / "tickets.csv").write_text("text,label,agent\nWhere is it?,post,Ann\n")

    done = user.run("demo", "--data", tmp_path / "tickets.csv")

    assert done.returncode == 2
    assert "tickets.csv has no row of two columns" in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize("count", [16, 360, 10_000])
def test_the_waves_hold_every_ticket_once(count: int) -> None:
    stream = [Ticket(str(number), "queue") for number in range(count)]
    parts = waves(stream, queues=6)
    assert [ticket for part in parts for ticket in part] == stream
    assert len(parts) >= 2
    assert all(parts)
