"""The rules that mark a run as suspect."""

import pytest

from strop.core.diagnose.trouble import reaction, signs
from strop.core.feedback.items import Run


def run(**fields):
    return Run(**{"id": "r", "input": "Where is order 7?", "output": "It has shipped."} | fields)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        ("That\u2019s not what I asked.", ["objects"]),
        ("no, I meant the other one", ["objects"]),
        ("Wrong.", ["objects"]),
        ("Please, where is order 7", ["asks_again"]),
        ("where is order 7 now?", ["asks_again"]),
        ({"question": "WHERE IS ORDER 7?"}, ["asks_again"]),
        ([user("Where is order 7?"), assistant("It has shipped."), user("You are wrong")], ["objects"]),
        ("Where is order 8?", []),
        ("No, thanks. That's all.", []),
        ("Wrong size arrived, can I swap it?", []),
        (None, []),
    ],
)
def test_the_next_turn_tells_of_the_answer(reply, found):
    assert reaction(run(), run(input=reply)) == found


def test_answering_the_agents_question_is_not_asking_again():
    assert not reaction(run(input="Cancel order today", output="Which one?"), run(input="Cancel order 7 today"))
    assert not reaction(run(input="yes"), run(input="yes"))


LOOK_UP = {"name": "find", "arguments": {"order": 7}, "result": "none"}
REQUEST = assistant(None, tool_calls=[{"id": "1", "function": {"name": "find", "arguments": "{}"}}])


@pytest.mark.parametrize(
    ("fields", "found"),
    [
        ({"tool_calls": [LOOK_UP, LOOK_UP]}, []),
        ({"tool_calls": [LOOK_UP] * 3}, ["tool_loop"]),
        ({"tool_calls": [LOOK_UP | {"result": percent} for percent in (10, 60, 100)]}, []),
        ({"tool_calls": [LOOK_UP | {"error": {"type": "KeyError"}}]}, ["tool_failed"]),
        ({"tool_calls": [LOOK_UP | {"result": "Error: no such order"}]}, ["tool_failed"]),
        ({"tool_calls": [LOOK_UP | {"result": {"error": None, "text": "Error codes, a guide"}}]}, []),
        ({"output": "I'm unable to access your order."}, ["gives_up"]),
        ({"output": "I'm unable to cancel an order that has shipped."}, []),
        ({"output": [REQUEST, {"role": "tool", "content": "ValueError: 7"}, assistant("Shipped.")]}, ["tool_failed"]),
        ({"output": [REQUEST] * 3}, ["tool_loop"]),
        ({"output": [user([{"type": "tool_result", "is_error": True}]), assistant("Shipped.")]}, ["tool_failed"]),
        ({"output": None, "error": "MaxTurnsExceeded: Max turns (10) exceeded"}, ["step_limit"]),
        ({"output": None, "error": "GraphRecursionError: Recursion limit of 25 reached"}, ["step_limit"]),
        ({"output": "Agent stopped due to iteration limit or time limit."}, ["step_limit"]),
        ({"output": "Set the recursion limit to 50."}, []),
        ({"output": {"reply": "I don't know."}}, ["gives_up"]),
        ({"output": {"messages": [user("I don't know my order's number"), assistant("It is 7.")]}}, []),
        ({"input": [assistant(7, tool_calls=[1, {"function": None}]), {"role": "tool"}, user([1])], "output": 0}, []),
    ],
)
def test_what_one_run_shows(fields, found):
    assert signs(run(**fields)) == found


def test_the_owner_may_name_other_ways_of_giving_up():
    assert signs(run(output="Keine Ahnung"), ["keine ahnung"]) == ["gives_up"]


def test_earlier_turns_count_only_if_they_have_no_run_of_their_own():
    turns = [user("Where is order 7?"), assistant("Lost."), user("That is wrong."), assistant("Found."), user("Good.")]
    assert signs(run(input=turns)) == ["objects"]
    assert signs(run(input=turns, conversation="c")) == []
