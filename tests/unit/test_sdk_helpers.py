"""`strop.model`, `strop.step`, and what importing them costs."""

import json
import runpy
import subprocess
import sys

import pytest

import strop
from strop.client import steps
from strop.errors import InputError
from tests.helpers.agents import write

MODELS = '[models]\ndefault = "big"\nfast = "small"\nbase_url = "http://127.0.0.1:1"\n'


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """`strop.model`, as called from a file in the folder `agent`, while working in the folder `work`."""
    write({"agent/src/a.py": "import strop\nask = lambda *task: strop.model(*task)", "work/empty": ""}, tmp_path)
    monkeypatch.delenv("STROP_MODELS", raising=False)
    monkeypatch.chdir(tmp_path / "work")
    return runpy.run_path(str(tmp_path / "agent/src/a.py"))["ask"]


def test_the_variable_outranks_the_nearest_manifest_which_outranks_the_working_directory(ask, tmp_path, monkeypatch):
    write({"work/strop.toml": '[models]\ndefault = "here"'}, tmp_path)
    assert ask() == "here"
    write({"agent/strop.toml": MODELS}, tmp_path)
    assert [ask(), ask("fast"), ask("unheard_of"), ask("base_url")] == ["big", "small", "big", "big"]
    monkeypatch.setenv("STROP_MODELS", '{"default": "given"}')
    assert ask("fast") == "given"


@pytest.mark.parametrize(("text", "why"), [(None, "no strop.toml"), ('name = "a"', r"Add \[models\]"), ("=", "TOML")])
def test_having_no_model_is_explained(ask, tmp_path, text, why):
    write({"agent/strop.toml": text} if text else {}, tmp_path)
    with pytest.raises(InputError, match=why):
        ask()


def test_steps_are_copied_and_only_inside_a_run():
    hits = [1]
    strop.step("before")
    with steps.collecting() as recorded:
        strop.step("search", hits=hits, name="web")
        hits.append(2)
    strop.step("after")
    assert recorded == [{"name": "search", "hits": [1], "name_": "web"}]


def test_any_detail_becomes_short_json():
    circle = []
    circle.append(circle)
    with steps.collecting() as recorded:
        strop.step("odd", circle=circle, nan=float("nan"), thing=object(), text="\ud800" * 9_999, rows=[0] * 9_999)
    assert len(json.dumps(recorded, allow_nan=False, ensure_ascii=False).encode()) < 3 * steps.MAX_CHARACTERS


def test_a_long_run_keeps_its_start_and_its_end():
    with steps.collecting() as recorded:
        for number in range(1_000):
            strop.step(str(number))
    assert (len(recorded), recorded[0]["name"], recorded[-1]["name"]) == (steps.MAX_STEPS, "0", "999")
    assert sum(step.get("steps_left_out", 1) for step in recorded) == 1_000


@pytest.mark.parametrize("use", ["strop.fill, strop.model, strop.step", "import strop.cli.main, strop.cli.status"])
def test_the_light_helpers_and_strop_status_import_nothing_heavy(use):
    code = f"import sys, strop; {use}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pydantic", "anthropic", "httpx2", "asyncio", "temporalio"}.intersection(loaded)


APPLICATION = """
import threading, strop

versions = strop.Agent("shop", directory="sdk")

def answer(question):
    with versions.run(question) as run:
        strop.step("think")
        run.output = question
    return [versions.flush(), threading.active_count()]
"""


def test_an_agent_in_a_trial_stays_quiet_and_leaves_its_steps_to_the_harness(tmp_path):
    write({"app.py": APPLICATION}, tmp_path)
    command = [sys.executable, "-m", "strop.sandbox.harness", "app.py:answer", "whole"]
    env = {"STROP_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    done = subprocess.run(command, input='"hi"\n', cwd=tmp_path, env=env, capture_output=True, text=True)
    reply = json.loads(done.stdout.splitlines()[-1])
    assert (reply["output"], reply["steps"], done.stderr) == ([True, 1], [{"name": "think"}], "")
    assert [path for path in (tmp_path / "sdk").rglob("*") if path.is_file()] == []
