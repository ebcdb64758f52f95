"""`@strop.tool` in production, and the replay of what it recorded."""

import asyncio
import inspect
import json
import os
from dataclasses import dataclass
from datetime import date

import pytest
from pydantic import BaseModel

import strop
from strop.client import replay
from strop.core.feedback.items import Run


@dataclass
class Line:
    due: date
    size: tuple[int, int]


class Order(BaseModel):
    number: int


class GoneError(Exception):
    def __init__(self, *, status):
        super().__init__(f"gone: {status}")


@pytest.fixture
def trial(monkeypatch, tmp_path):
    """Start a trial on these calls, once they have been through the API's model."""

    def begin(calls):
        monkeypatch.setenv(replay.VARIABLE, str(tmp_path / "strays"))
        monkeypatch.setattr(replay, "_current", None)
        run = Run.model_validate_json(json.dumps({"id": "r", "tool_calls": calls}))
        replay.begin(run.model_dump(exclude_none=True)["tool_calls"])

    return begin


@strop.tool
def count(word: str, limit: int = 3, **filters) -> str:
    """Never the same twice."""
    return os.urandom(8).hex()


def test_a_tool_is_the_same_function_outside_a_run():
    assert count("a") != count("a")
    assert (count.__name__, count.__doc__) == ("count", "Never the same twice.")
    assert list(inspect.signature(count).parameters) == ["word", "limit", "filters"]


def test_calls_match_however_their_arguments_were_passed_and_repeat_in_order(trial):
    with strop.recording() as calls:
        first, other, second = count("a"), count("b", x=1, y={2, 1}), count("a", 3)
    trial(calls)
    assert [count(y={1, 2}, x=1, word="b"), count(limit=3, word="a"), count("a")] == [other, first, second]
    assert replay.report() == {}
    with pytest.raises(replay.UnrecordedCallError, match="count"):
        count("a")
    assert replay.report() == {"unrecorded": ["count"]}


def test_a_recording_written_by_hand_may_leave_out_defaults(trial):
    trial([{"name": "count", "arguments": {"word": "a"}, "result": "7"}])
    assert count("a") == "7"


async def test_concurrent_calls_are_kept_in_the_order_that_they_began_in(trial):
    waits = [3, 0]

    @strop.tool(name="slow")
    async def wait():
        turns = waits.pop(0)
        for _ in range(turns):
            await asyncio.sleep(0)
        return turns

    with strop.recording() as calls:
        await asyncio.gather(wait(), wait())
    trial(calls)
    assert inspect.iscoroutinefunction(wait)
    assert (await asyncio.gather(wait(), wait()), calls[0]["name"]) == ([3, 0], "slow")


def test_results_come_back_as_the_type_that_the_tool_declares(trial):
    class Shop:
        @strop.tool
        def find(self, client: object) -> tuple[Order | None, dict[int, list[Line]]]:
            return Order(number=1), {4: [Line(date(2030, 1, 2), (3, 4))]}

    with strop.recording() as calls:
        found = Shop().find(object())
    trial(calls)
    assert Shop().find(object()) == found


@pytest.mark.parametrize("error", [KeyError("k"), GoneError(status=410), FileNotFoundError(2, "No such file")])
def test_an_exception_is_raised_again(trial, error):
    @strop.tool
    def fail():
        raise error

    with strop.recording() as calls, pytest.raises(type(error)):
        fail()
    trial(calls)
    with pytest.raises(type(error)) as raised:
        fail()
    assert raised.value is not error and raised.value.args == error.args


@pytest.mark.parametrize("value", [iter(()), float("nan"), "x" * 300_000], ids=["iterator", "nan", "long"])
def test_a_result_that_cannot_be_kept_harms_no_run_and_is_not_replayed(trial, value):
    fetch = strop.tool(lambda: value)
    with strop.recording() as calls:
        assert fetch() is value
    trial(calls)
    with pytest.raises(replay.UnrecordedCallError):
        fetch()


def test_calls_inside_a_tool_are_not_recorded():
    outer = strop.tool(name="outer")(lambda: count("a"))
    with strop.recording() as calls:
        outer()
    assert [call["name"] for call in calls] == ["outer"]


def test_a_side_effect_never_happens_in_a_trial(trial):
    sent = []

    @strop.tool(side_effects=True)
    def send(to):
        sent.append(to)
        return "sent"

    with strop.recording() as calls:
        send("ann")
    trial(calls)
    assert (send("ann"), send("bob"), sent) == ("sent", None, ["ann"])
    attempts = [{"name": "send", "arguments": {"to": to}} for to in ("ann", "bob")]
    assert replay.report() == {"attempts": attempts, "unrecorded": ["send"]}
