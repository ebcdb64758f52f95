"""What the dashboard decides by itself: how long it waits for Temporal, and how it words a bad value."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from strop.core import validation
from strop.core.agent.manifest import parse_manifest
from strop.core.diagnose.introspection import amount, study
from strop.core.explain.quality import Mark
from strop.core.explain.record_filters import RunFilter, holds, listed
from strop.core.feedback.cases import Case
from strop.core.feedback.items import Run
from strop.core.problems.views import Example, Share
from strop.core.trial.gate import Pair
from strop.core.trial.recap import differences
from strop.core.trial.scoring import Scored
from strop.errors import InputError
from strop.server.dashboard import pages, plots, problems, tabs
from tests.helpers.agents import router


async def test_pages_share_one_late_question_and_ask_again_once_it_has_ended(monkeypatch):
    thawed, asked = asyncio.Event(), []

    async def ask():
        asked.append(asyncio.current_task())
        await thawed.wait()
        return "idle"

    monkeypatch.setattr(pages, "PATIENCE", 0.001)
    assert await pages.promptly("frozen", ask) is None
    monkeypatch.setattr(pages, "PATIENCE", 60)
    assert await pages.promptly("frozen", ask) is None
    assert len(asked) == 1

    thawed.set()
    await asyncio.wait(asked)
    assert await pages.promptly("frozen", ask) == "idle"


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ({"version": "v2"}, "`version` should be a whole number, not 'v2'."),
        ({"crashed": "maybe"}, "`crashed` should be true or false, not 'maybe'."),
        ({"search": "x" * 1_201}, "`search` may have 200 characters, and has 1,201."),
        ({"key": "a\0"}, "`key` holds a NUL character."),
        ({"colour": "red"}, "`colour` is not a known key. Leave it out."),
    ],
)
def test_a_bad_filter_names_its_field_and_its_fault(query, said):
    with pytest.raises(ValidationError) as raised:
        RunFilter(**query)
    [fault] = raised.value.errors()
    assert validation.of_request(fault | {"loc": ("query", *fault["loc"])}) == said


def test_a_long_reason_is_refused_and_not_cut():
    assert pages.reason(" too\r\n slow\0 ") == "too slow"
    with pytest.raises(InputError, match="this one has 1,001"):
        pages.reason("x" * 1_001)


def test_a_tab_that_does_not_apply_is_hidden_unless_its_page_is_open():
    def last(hidden, current):
        tab = tabs.shown(hidden, current)[-1]
        return tab.name, tab.path

    assert last(set(), "") == ("Guidance", "tell")
    assert last({"tell"}, "") == ("Skills", "skills")
    assert last({"tell", "skills"}, "") == ("History", "cycles")
    assert last({"tell", "skills"}, "tell") == ("Tell", "tell")


@pytest.mark.parametrize(
    ("value", "measure", "said"),
    [
        (4.00815e-05, "seconds", "0.0401 ms"),
        (0, "seconds", "0 s"),
        (10, "seconds", "10 s"),
        (1_234_567.8, "seconds", "1,234,568 s"),
        (3e-05, "cost", "$0.00003"),
        (1.5, "cost", "$1.50"),
        (2e6, "tokens", "2,000,000 tokens"),
    ],
)
def test_an_amount_has_no_exponent(value, measure, said):
    assert amount(value, measure) == said


def test_a_problems_plot_keeps_a_gap_for_a_day_without_runs_and_is_not_flattened_by_unsorted_failures():
    start = datetime(2026, 3, 1, tzinfo=UTC)
    counts = {0: (2, 0), 1: (1, 90), 3: (0, 0)}
    days = {start + timedelta(day): Share.of("reported", 100, *failed) for day, failed in counts.items()}
    fix = Mark(start + timedelta(2), "published", 2)
    plot = plots.shares_by_day(days, plots.Period(start, start + timedelta(4), [fix]))
    assert [label for _, label in plot.up] == ["0%", "2%", "4%", "6%", "8%"]
    assert [(bar.x + bar.width / 2, bar.y, bar.top) for bar in plot.bars] == [
        (12.5, 75, 75),
        (37.5, 87.5, 0),
        (87.5, 100, 100),
    ]
    assert [(flag.x, flag.versions) for flag in plot.flags] == [(50, [2])]
    assert plot.is_cut and not plots.shares_by_version({1: days[start]}).is_cut


def test_a_report_names_every_abstention_for_people_and_none_for_a_model():
    runs = [Run(id=f"run-{n}", input=f"loan {n}", output="I don't know", seconds=4.00815e-05) for n in range(8)]
    report = study(parse_manifest(router()["strop.toml"].encode()), {}, 1, runs, datetime.now(UTC))
    assert report.abstentions.runs == [run.id for run in reversed(runs)]
    assert "and 3 more" in report.text() and "median 0.0401 ms" in report.text()
    assert "run-" not in str(report.for_a_model())


ASKED = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Yes?"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": {"name": "find"}}]}


def difference(asked):
    case = Case("c", asked)
    runs = {case.score_key: Scored(output="Yes?", score=1)}
    return differences([Pair("c", 0, 1)], {"c": case}, runs, runs)[0]


@pytest.mark.parametrize("wrap", [list, lambda messages: {"messages": messages}])
def test_a_conversation_is_listed_and_quoted_by_its_last_words(wrap):
    asked = wrap([*ASKED * 30, {"role": "user", "content": [{"type": "text", "text": "Where is it?"}]}])
    short = {"role": "assistant", "content": "I don't know."}
    output = wrap([CALL, {"role": "tool", "content": "nothing " * 40}, short])
    row = listed({"input": asked, "output": output, "expected": short})
    assert (row["input"], row["output"], row["expected"]) == ("Where is it?", "I don't know.", short)
    assert pages.asked(asked) == difference(asked).input == "Where is it?"
    run = Run(id="r", input=asked, output=output)
    report = study(parse_manifest(router()["strop.toml"].encode()), {}, 1, [run], datetime.now(UTC))
    assert [(each.input, each.what) for each in report.abstentions.examples] == [("Where is it?", "I don't know.")]


@pytest.mark.parametrize("asked", [ASKED[0], {"messages": ASKED, "account": 7}])
def test_programs_get_a_short_input_whole_and_pages_show_its_words(asked):
    assert listed({"input": asked}) == {"input": asked, "clipped": []}
    assert json.loads(difference(asked).input) == asked
    parts = pages.templates.get_template("story_parts.html").module
    assert ">Hello<" in parts.difference(difference(asked))


def test_a_search_skips_the_markup_of_a_tool_call():
    assert holds([CALL], "find") and not holds([CALL], "function")
    assert holds({"type": "refund"}, "refund")


def test_a_problems_example_is_the_last_turn_of_its_run_masked():
    asked = [*ASKED, {"role": "user", "content": "Write to ann@example.com"}]
    answer = [CALL, {"role": "tool", "content": "x" * 2_000}, {"role": "assistant", "content": "No."}]
    case = Case("c", asked, output=answer, run="r")
    turn = problems._last_turn(Example.model_construct(run="r", output="[cut]"), case)
    assert turn.input.startswith("Write to") and "ann@" not in turn.input and turn.output == "No."
    assert problems._last_turn(Example.model_construct(run="older", output="Never."), case).output == "Never."


@pytest.mark.parametrize(("reported", "days", "axis"), [(1, 3, "day"), (1, 1, "version"), (0, 1, "scan")])
def test_a_problem_opens_on_a_plot_that_shows_it(reported, days, axis):
    day = SimpleNamespace(share=Share.of("reported", 40, reported, 0), scan_share=Share.of("scan", 20, 3, 0))
    assert problems._most_telling(SimpleNamespace(days=[day] * days)) == axis
