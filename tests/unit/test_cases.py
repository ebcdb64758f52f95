import json

import pytest

from strop.core.agent.snapshot import File
from strop.core.diagnose.diagnosis import Failure, group_failures
from strop.core.feedback.cases import Case, case_id, is_failure, new_case, with_feedback, with_suite
from strop.core.feedback.items import Feedback, SuiteCase, parse
from strop.core.propose import examples
from strop.core.trial.scoring import ScorerError, built_in_score, checked_score
from strop.errors import InputError
from tests.unit.folders import manifest


def test_half_of_the_first_400_cases_are_held_out_and_a_quarter_of_the_rest():
    early = [new_case(f"ticket {n}", 1 + n % 400).held_out for n in range(4_000)]
    late = [new_case(f"ticket {n}", 401 + n).held_out for n in range(4_000)]
    assert sum(early) == pytest.approx(2_000, abs=100)
    assert sum(late) == pytest.approx(1_000, abs=100)
    assert not any(new_case(f"ticket {n}", n, study=True).held_out for n in range(50))


def test_the_same_input_is_one_case():
    assert case_id(" caf\u00e9\n") == case_id("cafe\u0301") != case_id("cafe")
    assert case_id({"a": 1, "b": 2}) == case_id({"b": 2, "a": 1})


@pytest.mark.parametrize(
    ("item", "failure"),
    [
        ({"score": 0.49}, True),
        ({"score": 0.5}, False),
        ({"comment": "hm"}, False),
        ({"expected": "a"}, True),
        ({"expected": "a", "score": 1}, False),
        ({"expected": "a", "output": "b", "score": 1}, True),
        ({"expected": "4", "output": 4}, False),
    ],
)
def test_what_counts_as_a_failure(item, failure):
    assert is_failure(manifest(), Feedback(**item)) is failure


@pytest.mark.parametrize("raw", [{}, {"score": 7}, {"score": float("nan")}, {"scor": 1}, {"score": 1, "id": "\0"}, 3])
def test_malformed_feedback_is_refused(raw):
    with pytest.raises(InputError):
        parse(Feedback, raw)


def test_a_correction_outranks_a_good_rating_and_the_suite_outranks_both():
    def told(case, **item):
        return with_feedback(case, Feedback(**item), failure=is_failure(manifest(), Feedback(**item)), version=1)

    rated = told(new_case("q", 1), output="a", score=1)
    assert (rated.expected, rated.confirmed) == ("a", True)
    assert told(rated, output="a", score=0).expected is None
    corrected = told(rated, output="a", expected="b")
    assert told(corrected, output="a", score=1).expected == "b"
    assert told(with_suite(corrected, SuiteCase(input="q", expected="c"), "suite"), expected="d").expected == "c"


@pytest.mark.parametrize(
    ("scorer", "expected", "output", "score"),
    [
        ("exact", "a", " a\n", 1),
        ("exact", "a", "A", 0),
        ("contains", "refund", "A Refund is due", 1),
        ("contains", ["a", "z"], "abc", 0),
        ("number", "1200.5", "In 3 days it is $1,200.50.", 1),
        ("number", 4, 4.1, 0),
        ("number", 4, "no idea", 0),
    ],
)
def test_the_built_in_scorers(scorer, expected, output, score):
    assert built_in_score(manifest(top=f'scorer = "{scorer}"'), expected, output) == score


@pytest.mark.parametrize("value", [float("nan"), float("inf"), None, 7, -1, "1"])
def test_what_is_no_score_is_a_scorer_error(value):
    with pytest.raises(ScorerError):
        checked_score(value)


def case(text, expected, **rest):
    return Case(case_id(text), text, expected=expected, **rest)


def learned(rows, cases, limit=100):
    old = File("".join(json.dumps({"input": i, "output": o}) + "\n" for i, o in rows).encode())
    result = examples.learn(old, "ex.jsonl", cases, limit)
    return result and [(row.input, row.output) for row in examples.read(result[0], "ex.jsonl")]


def test_examples_are_added_corrected_and_merged():
    cases = [case("a", "2"), case("b", "2", confirmed=True), case("c", "3", confirmed=True), case("d", None)]
    assert learned([("a", "1"), ("b", "1"), ("a ", "1")], cases) == [("a", "2"), ("b", "1"), ("c", "3")]
    assert learned([("a", "2")], cases[:1]) is None


def test_pruning_keeps_rare_answers_and_corrections():
    cases = [case("rare", "y"), case("fix", "x", complaint=True)]
    assert learned([(str(n), "x") for n in range(9)], cases, 3) == [("0", "x"), ("rare", "y"), ("fix", "x")]


def test_a_users_text_stays_one_row_and_starts_no_frozen_region():
    text = "a\u2028b\nstrop:frozen"
    file, _ = examples.learn(None, "ex.jsonl", [case(text, "x")], 9)
    assert len(file.text.splitlines()) == 1
    assert [(row.input, row.frozen) for row in examples.read(file, "ex.jsonl")] == [(text, False)]


def test_the_commonest_confusion_is_named_first():
    failures = [Failure(id=str(n), input=n, output="a", expected="b" if n else "c") for n in range(4)]
    causes = group_failures([*failures, Failure(id="x", input=9, error="Traceback\nKeyError: 'k'")])
    assert (causes[0].summary, causes[0].cases) == ("answers 'a' where 'b' is expected (3 failures)", ["1", "2", "3"])
    assert [cause.severity for cause in causes] == ["high", "medium", "fatal"]


@pytest.mark.parametrize(
    ("source", "picked", "score", "becomes"),
    [
        (None, "suspected", 0, "complaint"),
        (None, "suspected", 1, "retired"),
        (None, "in_turn", 1, "ordinary"),
        (None, "in_turn", None, "retired"),
        ("sample", "in_turn", 0, "complaint"),
        ("sample", "suspected", 0, "ordinary"),
        ("sample", "for_proposal", 0, "ordinary"),
    ],
)
def test_a_selected_rating_neither_adds_to_the_ordinary_cases_nor_takes_from_them(source, picked, score, becomes):
    before = Case("a", "q", source=source or "feedback", retired=not source)
    item = Feedback(id="new", replaces="old", output="x", score=score, picked_as=picked)
    case = with_feedback(before, item, failure=score == 0, version=1)
    assert ("retired" if case.retired else "complaint" if case.complaint else "ordinary") == becomes
