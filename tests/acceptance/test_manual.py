"""The README, the quickstart and some how-to pages, typed as they stand. Workspaces keep their agents apart."""

import json

import openpyxl
import pytest

from strop.client.api import Api
from tests.agents import Agent, jsonl, unique_name, write
from tests.mechanic import repair, scripted
from tests.model_server import ModelServer
from tests.reader import Reader

# In this order, after the README. Each with something that it must print.
HOW_TO = {
    "debugging": "I want a refund",
    "records": "ticket-4711",
    "watching": "results/latest.md",
    "importing": "feedback.csv",
}


@pytest.fixture(scope="module")
def newcomer(stack, tmp_path_factory):
    """One who has followed the README: the reader, what was printed, and the agent."""
    workspace = unique_name()
    reader = Reader(stack, tmp_path_factory.mktemp("readme"), workspace)
    with Api(stack.url, stack.token, workspace) as api:
        yield reader, reader.follow("README.md"), Agent(api, "router", {})


def test_the_readme_leads_to_a_published_version(newcomer):
    reader, printed, agent = newcomer
    assert "`strop approve router`" in printed
    assert '+{"input": "I want a refund", "output": "billing"}' in printed
    wanted = {"phase": "watching", "live_version": 2, "stable_version": 1, "feedback_total": 1}
    assert agent.status().items() >= wanted.items()
    assert agent.cycle(1)["verdict"] == "unsure"

    assert json.loads(reader.type("strop checkout router live --json"))["version"] == 2
    assert "I want a refund" in (reader.folder / "live/examples.jsonl").read_text()
    assert json.loads(reader.type("strop register live --json"))["changed"] is False
    assert "live, unproven" in reader.type("strop checkout router old --version 1 && strop versions router")
    assert (reader.folder / "old/examples.jsonl").read_bytes() == (reader.folder / "router/examples.jsonl").read_bytes()


@pytest.fixture(scope="module")
def owner(newcomer):
    """The newcomer, with the files and records that the how-to pages speak of."""
    reader, _, agent = newcomer
    files = {
        "ratings.csv": "Ticket,output,rating\nMy login fails,account,5\n",
        "suite.jsonl": jsonl([{"input": "Where is my parcel?", "expected": "shipping"}]),
    }
    write(files, reader.folder)
    book = openpyxl.Workbook()
    for row in (("input", "expected"), ("Send my invoice", "billing")):
        book.active.append(row)
    book.save(reader.folder / "ratings.xlsx")
    agent.send_runs([{"id": "ticket-4711", "version": 2, "input": "I want a refund", "output": "billing"}])
    return reader, agent


@pytest.mark.parametrize("page", HOW_TO)
def test_a_how_to_page_works_as_written(owner, page):
    reader, _ = owner
    case = json.loads(reader.type("strop cases router --search refund --json")) if page == "records" else None
    assert HOW_TO[page] in reader.follow(f"docs/how-to/{page}.md", case and {"CASE": case[0]["id"]})


def sort_mail(request):
    mail = json.dumps(request.body["messages"])
    return "billing" if "invoice" in mail or ("refund" in mail and "money" in request.body["system"]) else "shipping"


def test_the_quickstart_publishes_and_rolls_back_with_and_without_a_model(stack, tmp_path):
    workspace = unique_name()
    mend = repair(edits=[{"file": "prompt.md", "search": "for invoices", "replace": "for all about money"}])
    with ModelServer(scripted(mend, agent=sort_mail)) as server:
        # Each further sandbox would import the SDK again.
        local = f'[trial]\nconcurrency = 1\n[models]\nbase_url = "{server.url}"\n'
        printed = Reader(stack, tmp_path, workspace).follow("docs/quickstart.md", {"[models]\n": local})
    assert '+Sort the mail. Answer "billing" for all about money' in printed
    with Api(stack.url, stack.token, workspace) as api:
        for name in ("sorter", "asker"):
            assert [(row["version"], row["live"]) for row in api.versions(name)] == [(1, True), (2, False)]
