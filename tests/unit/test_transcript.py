"""Runs as a person reads them, and what a search of records matches."""

import json
import re

import pytest

from strop.core.explain import transcript
from strop.core.explain.record_filters import RunFilter, holds, pattern

ASKED, ANSWER = {"role": "user", "content": "Where is 7?"}, {"role": "assistant", "content": "It is lost."}
FUNCTION = {"name": "look_up", "arguments": '{"order": 7}'}
OPENAI = [
    {"role": "assistant", "content": "One moment.", "tool_calls": [{"id": "c", "function": FUNCTION}]},
    {"role": "tool", "tool_call_id": "c", "content": '{"state": "lost"}'},
]
RESPONSES = [
    {"role": "assistant", "content": [{"type": "output_text", "text": "One moment."}]},
    {"type": "function_call", "call_id": "c", **FUNCTION},
    {"type": "function_call_output", "call_id": "c", "output": '{"state": "lost"}'},
]
USE = {"type": "tool_use", "id": "c", "name": "look_up", "input": {"order": 7}}
RESULT = {"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": '{"state": "lost"}'}]}
ANTHROPIC = [
    {"role": "assistant", "content": [{"type": "text", "text": "One moment."}, USE]},
    {"role": "user", "content": [RESULT]},
]
RECORDED = {"name": "look_up", "arguments": {"order": 7}, "result": {"state": "lost"}}
CALL = ("look_up", {"order": 7}, {"state": "lost"})


def read(*turns):
    every = [entry for turn in turns for entry in (*turn.history, *turn.entries)]
    return [(each.name, each.value, each.result) if each.kind == "call" else each.value for each in every]


@pytest.mark.parametrize("middle", [OPENAI, RESPONSES, ANTHROPIC], ids=["chat", "responses", "anthropic"])
def test_a_tool_call_stands_once_with_its_result_wherever_the_run_carries_it(middle):
    whole = [ASKED, *middle, ANSWER]
    for run in (
        {"input": whole[:-1], "output": "It is lost."},
        {"input": whole, "output": "It is lost.", "tool_calls": [RECORDED]},
        {"input": "Where is 7?", "output": whole[1:]},
        {"input": {"messages": [ASKED]}, "output": {"messages": whole}},
    ):
        assert read(transcript.turn({"id": "r", **run})) == ["Where is 7?", "One moment.", CALL, "It is lost."]


def test_failures_are_marked_and_what_is_not_understood_is_kept():
    failed = transcript.entries([ANTHROPIC[0], {"role": "user", "content": [RESULT | {"is_error": True}]}, {"odd": 1}])
    assert [(each.name, each.failed) for each in failed] == [("assistant", False), ("look_up", True), ("other", False)]
    told = transcript.entries([ANTHROPIC[0], {"role": "user", "content": [RESULT | {"content": "Error: no order"}]}])
    assert told[-1].failed
    raised = {"name": "look_up", "error": {"type": "KeyError", "args": [7]}}
    crashed = transcript.turn({"id": "r", "input": {"order": 7}, "tool_calls": [raised], "error": "Boom"})
    assert read(crashed) == [{"order": 7}, ("look_up", {}, "KeyError: 7"), "Boom"]


@pytest.mark.parametrize("carries_history", [False, True])
def test_a_conversation_is_whole_and_repeats_nothing(carries_history):
    runs, history = [], []
    for n in range(3):
        history.append({"role": "user", "content": f"q{n}"})
        asked = list(history) if carries_history else f"q{n}"
        runs.append({"id": n, "input": asked, "output": f"a{n}", "tool_calls": [RECORDED] * (n == 0)})
        history.append({"role": "assistant", "content": f"a{n}"})
    for place in range(3):
        turns = transcript.conversation(runs[:place], runs[place], runs[place + 1 :])
        assert read(*turns) == ["q0", CALL, "a0", "q1", "a1", "q2", "a2"]


def test_a_run_whose_earlier_turns_have_expired_shows_those_in_its_input():
    run = {"id": "r", "input": [ASKED, ANSWER, ASKED, ANSWER, ASKED], "output": "Still."}
    assert len(read(*transcript.conversation([{"id": "e", "input": "Where is 7?", "output": "x"}], run, []))) == 6


@pytest.mark.parametrize(
    ("typed", "stored", "found"),
    [
        ("refund ", "A refund", True),
        ("don\u2019t", "I don't", True),
        ("don't", "I don\u2019t", True),
        ("\u201cyes\u201d", 'say "yes"', True),
        ("order", {"order": 7}, False),
        ("user", [ASKED], False),
        ("admin", {"who": {"kind": "admin"}}, True),
    ],
)
def test_search_forgives_spaces_and_quotes_and_reads_only_values(typed, stored, found):
    search = RunFilter(search=typed).search
    for escaped in (True, False):
        assert (
            bool(re.search(pattern(search), json.dumps(stored, ensure_ascii=escaped)) and holds(stored, search))
            == found
        )
