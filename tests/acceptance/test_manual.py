"""The manual's commands, typed as they stand. `tests/helpers/manual_runner.py` names those that are not, and why."""

import json
import shutil
from pathlib import Path

import pytest

from strop.client.api import Api
from tests.helpers import manual
from tests.helpers.agents import Agent, toml, unique_name
from tests.helpers.manual_fixtures import ONE_CASE, Office, add_a_rule
from tests.helpers.manual_runner import NOT_RUN, Reader, commands, is_run
from tests.helpers.model_server import ModelServer
from tests.helpers.modelled import ASKS
from tests.helpers.scripted_model import repair, scripted

# In this order, after the README. Each with something that it must print.
IN_THE_OFFICE = {
    "docs/how-to/debugging.md": "I want a refund",
    "docs/how-to/records.md": "ticket-4711",
    "docs/how-to/problems.md": "'billing' is expected",
    "docs/how-to/watching.md": "results/latest.md",
    "docs/how-to/importing.md": "feedback.csv",
    "docs/how-to/running.md": "Dashboard",
    "docs/how-to/access.md": "of alice is revoked",
    "docs/how-to/announcements.md": "announcer v1 is live",
    "docs/how-to/git.md": "merged v1 is live",
    "docs/how-to/claude-code.md": "skills-of-my-project",
    "docs/how-to/skills.md": "billing",
    "docs/how-to/telling.md": "published as v2",
    "docs/how-to/triggers.md": "Stored",
    "docs/how-to/serve.md": "unsure",
    "docs/how-to/retention.md": "Erased 1 run",
    "docs/how-to/backup.md": "Restored",
    "docs/reference/telemetry.md": "# TYPE strop_",
    "examples/node-client/README.md": '"subject":"bob"',
    "docs/reference/commands.md": "with no difference",
}
NEEDS = {
    "docs/how-to/announcements.md": "openssl",
    "docs/reference/telemetry.md": "curl",
    "examples/node-client/README.md": "node",
}
ELSEWHERE = {
    "README.md": "test_manual.py",
    "docs/quickstart.md": "test_manual.py",
    "docs/how-to/otlp.md": "test_manual.py",
    "docs/how-to/eval.md": "test_manual.py",
    "docs/how-to/optimize.md": "test_optimize.py",
    "docs/how-to/deploy.md": "test_deploying.py",
    "docs/how-to/upgrade.md": "test_deploying.py",
    "examples/monitor/README.md": "test_example_monitor.py",
    "examples/forecaster/README.md": "test_examples.py",
    "examples/research-graph/README.md": "test_examples.py",
    "examples/support-bot/README.md": "test_examples.py",
    "examples/support-skill/README.md": "test_skills.py",
}
TRACED = """
import sys
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export, sampling

provider = TracerProvider(sampling.ALWAYS_ON)
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter(timeout=60)))
attributes = {"gen_ai.operation.name": "invoke_agent"}
provider.get_tracer("agent").start_span(f"invoke_agent {sys.argv[1]}", attributes=attributes).end()
"""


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
def office(stack, newcomer):
    reader, _, agent = newcomer
    with ModelServer(add_a_rule) as model:
        yield Office(stack, agent.api, reader, model)


@pytest.mark.parametrize("page", IN_THE_OFFICE)
def test_a_page_works_as_written(office, page, new_database):
    office.new_database = new_database
    if (program := NEEDS.get(page)) and not shutil.which(program):
        pytest.skip(f"needs {program}")
    name = page.removesuffix("/README.md").removesuffix(".md").rpartition("/")[2].replace("-", "_")
    printed = office.reader.follow(page, **getattr(office, f"set_{name}", dict)())
    assert IN_THE_OFFICE[page] in printed
    for agent in office.agents.values():
        agent.rest()


def test_the_otlp_page_sets_up_an_exporter(stack, register, tmp_path):
    agent, (script,) = register(ONE_CASE), manual.scripts(manual.ROOT / "docs/how-to/otlp.md")
    script = script.replace("http://127.0.0.1:PORT", stack.url).replace("~/.local/share/strop", str(stack.home))
    (tmp_path / "traced.py").write_text(TRACED)
    Reader(stack, tmp_path).type(f"{script}python traced.py {agent.name}")
    assert len(agent.api.runs(agent.name)["items"]) == 1


def test_the_eval_page_compares_with_a_branch_and_with_another_model(stack, tmp_path):
    (folder := tmp_path / "my-agent").mkdir()
    (folder / "agent.py").write_text(ASKS + '"Route it."')
    (folder / "cases.csv").write_text("input,expected\nan invoice,billing\n")
    manifest = {"name": "a", "entry": "agent.py:answer", "cases": "cases.csv", "may_change": {"agent.py": "code"}}
    with ModelServer(lambda request: "billing" if request.body["model"] == "NAME" else "other") as server:
        (folder / "strop.toml").write_text(toml(manifest | {"models": {"default": "small", "base_url": server.url}}))
        reader = Reader(stack, tmp_path)
        reader.type("cd my-agent\ngit init -qb main\ngit add .\ngit -c user.name=a -c user.email=a@b.c commit -qm a")
        printed = reader.follow("docs/how-to/eval.md")
    assert "Against git:main: score 0.0%" in printed
    assert "won 1, lost 0" in printed


def test_every_command_of_the_manual_is_run_or_has_a_reason():
    shown = {manual.name(page): commands("\n".join(manual.scripts(page))) for page in manual.PAGES}
    assert {page for page, found in shown.items() if any(map(is_run, found))} == {*IN_THE_OFFICE, *ELSEWHERE}
    for page, test in ELSEWHERE.items():
        assert page.removesuffix("/README.md").removeprefix("examples/") in (Path(__file__).parent / test).read_text()
    everything = [command for found in shown.values() for command in found]
    assert [start for start in NOT_RUN if not any(command.startswith(start) for command in everything)] == []


def test_a_block_is_cut_into_its_commands():
    block = ["a \\\n  b", "cat > f <<'EOF'\nstrop down\n\nEOF", "for x in y; do\n    z\ndone", "strop down"]
    assert commands("# a comment\n" + "\n\n".join(block)) == block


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
