"""Rating runs and editing cases: nothing that a person says is lost, or taken and then ignored."""

import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from strop.client.api import Api
from strop.errors import InputError
from tests.helpers.agents import Agent, jsonl, router
from tests.helpers.dashboard_client import Visitor

IN_THE_FILE = [{"input": "filed 1", "expected": "billing"}, {"input": "filed 2", "expected": ""}]


class Desk:
    """One agent and one person for all these tests, each of which brings its own run."""

    def __init__(self, agent, visitor):
        self.agent, self.api, self.visitor, self.submit = agent, agent.api, visitor, visitor.submit
        self.home = f"/w/default/{agent.name}"

    def run(self, text=None):
        name = uuid.uuid4().hex
        self.agent.send_runs([{"id": name, "input": text or name, "output": "unknown"}])
        return name

    def page(self, run):
        return self.visitor.open(f"{self.home}/run?id={run}")

    def rate(self, page, rating, **typed):
        return self.submit(page, "/run/rate", rating=rating, **typed)

    def case(self, run):
        self.agent.rest()
        return self.api.change_case(self.agent.name, self.api.run(self.agent.name, run)["case"])

    def ratings(self, run):
        said = self.api.feedback(self.agent.name, run=run)["items"]
        return [(item["score"], item["expected"], item["comment"]) for item in said if not item["replaced"]]


@pytest.fixture(scope="module")
def desk(stack):
    with Api(stack.url, stack.token) as api, Visitor(stack, api) as visitor:
        yield Desk(Agent.register(api, router({"cases.jsonl": jsonl(IN_THE_FILE)})), visitor)


def test_a_corrected_run_makes_a_case_that_expects_the_correction(desk):
    run = desk.run()
    drawn_before = desk.page(run)
    desk.rate(drawn_before, "bad", expected="refunds")
    desk.submit(drawn_before, "/run/case")
    assert desk.case(run)["expected"] == "refunds"


def test_the_api_makes_no_case_of_an_answer_that_was_called_wrong(desk):
    run = desk.run()
    desk.agent.send([{"id": f"{run}a", "run": run, "score": 0}])
    with pytest.raises(InputError, match="rated bad, and not corrected"):
        desk.api.add_case(desk.agent.name, run=run)
    desk.agent.send([{"id": f"{run}b", "replaces": f"{run}a", "expected": "refunds"}])
    assert desk.api.add_case(desk.agent.name, run=run)["expected"] == "refunds"


def test_a_rating_repairs_a_case_that_a_person_made_or_marked_critical(desk):
    run = desk.run()
    desk.submit(desk.page(run), "/run/case", critical="on")
    assert "Its case still expects this answer" in desk.rate(desk.page(run), "bad").text
    corrected = desk.rate(desk.page(run), "bad", expected="refunds")
    assert "Its case now expects 'refunds'" in corrected.text
    assert desk.case(run).items() >= {"expected": "refunds", "critical": True}.items()

    desk.rate(corrected, "good")
    assert (desk.ratings(run), desk.case(run)["expected"]) == ([(1, None, None)], "unknown")


@pytest.mark.parametrize("answer", ["refunds " * 100, "x" * 200_001], ids=["long", "too long for a box"])
def test_a_correction_stays_when_a_comment_is_added(desk, answer):
    run = desk.run()
    drawn_before = desk.page(run)
    reopened = desk.rate(drawn_before, "bad", expected=answer)
    assert reopened.form("/run/rate").fields["expected"] == (answer if len(answer) < 1_000 else "")
    for page, comment in ((reopened, "rude"), (drawn_before, "slow")):
        assert desk.rate(page, "bad", comment=comment).form("/run/rate").fields["comment"] == comment
    assert desk.case(run).items() >= {"expected": answer, "comment": "slow"}.items()


def test_a_correction_that_its_case_does_not_take_says_why(desk, stack):
    run = desk.run("filed 1")
    page = desk.rate(desk.page(run), "bad", expected="refunds")
    why = "Its case still expects 'billing', since it is in the case file"
    assert why in page.text and why in desk.api.run(desk.agent.name, run)["not_applied"]
    assert why in stack.run("feedback", desk.agent.name, "--input", "filed 1", "--expected", "refunds").stderr
    desk.submit(page, "/run/case")
    assert desk.case(run)["expected"] == "refunds"

    desk.api.change_case(desk.agent.name, desk.case(run)["id"], retired=True)
    page = desk.rate(desk.page(run), "bad", expected="loans")
    assert "Its case was retired by" in page.text
    desk.submit(page, "/run/case")
    assert desk.case(run).items() >= {"expected": "loans", "retired": False}.items()


def test_two_people_who_edit_one_case_both_keep_their_change_or_are_warned(desk):
    run = desk.run("filed 2")
    opened = desk.visitor.open(f"{desk.home}/cases/{desk.case(run)['id']}")
    desk.submit(opened, "/fix", critical="on")
    desk.submit(opened, "/fix", expected="refunds")
    assert desk.case(run).items() >= {"expected": "refunds", "critical": True}.items()
    desk.submit(opened, "/fix", critical="on")
    refused = desk.submit(opened, "/fix", expected="my loans")
    assert refused.status == 409 and "has become 'refunds'" in refused.text and "my loans" in refused.text
    assert desk.case(run)["expected"] == "refunds"


def test_a_person_has_one_rating_of_a_run_from_however_many_tabs(desk):
    run = desk.run()
    tab = desk.page(run)
    for rating in ("good", "bad", "good", "good"):
        assert f"You rated this run {rating}." in desk.rate(tab, rating).text
        assert desk.ratings(run) == [(rating == "good", None, None)]
    assert len(desk.api.feedback(desk.agent.name, run=run)["items"]) == 3

    with ThreadPoolExecutor(4) as tabs:
        assert {page.status for page in tabs.map(lambda n: desk.rate(tab, "bad", comment=n), "abcd")} == {200}
    assert len(desk.ratings(run)) == 1

    author = desk.api.feedback(desk.agent.name, run=run)["items"][0]["author"]
    desk.agent.send([{"id": f"dashboard-{run}", "run": run, "score": 0, "author": author}])  # as 0.1.0 could leave it
    desk.rate(tab, "good")
    assert desk.ratings(run) == [(1, None, None)]


def test_a_rating_that_contradicts_its_answer_is_refused_and_the_text_kept(desk):
    run = desk.run()
    for rating, answer, why in (("good", "Not known.", "differs from the run's"), ("bad", "unknown", "the run gave")):
        refused = desk.rate(desk.page(run), rating, expected=answer)
        assert refused.status == 422 and why in refused.text and f"What you typed{answer}" in refused.text
    assert desk.ratings(run) == []
    desk.rate(desk.page(run), "good", expected="unknown ")
    assert desk.ratings(run) == [(1, "unknown ", None)]


def test_a_case_that_expects_an_empty_answer_can_be_marked_critical(desk):
    run = uuid.uuid4().hex
    desk.agent.send_runs([{"id": run, "input": run, "output": ""}])
    desk.submit(desk.submit(desk.page(run), "/run/case"), "/fix", critical="on")
    assert desk.case(run).items() >= {"expected": "", "critical": True}.items()


def test_pages_link_to_the_next_run_and_to_retired_cases_but_to_no_missing_run(desk):
    older, newer = desk.run(), desk.run()
    assert f"{desk.home}/run?id={older}" in desk.page(newer).links
    desk.agent.send([{"id": "orphan", "run": "never", "input": "orphaned", "expected": "billing"}])
    desk.agent.rest()
    item = desk.visitor.open(f"{desk.home}/feedback-item?id=orphan")
    case = desk.visitor.open(next(link for link in item.links if "/cases/" in link))
    assert "has not come" in item.text and not [link for link in item.links + case.links if "run?id" in link]

    desk.submit(case, "/retire", retired="true")
    searched = desk.visitor.open(f"{desk.home}/cases?search=orphaned+")
    assert "Retired cases are hidden" in searched.text
    assert "orphaned" in desk.visitor.open(next(link for link in searched.links if "retired=" in link)).text
