"""Histories, the database and generated clients hold these names, so they stay as 0.1.0 spelled them."""

import gzip
import importlib
import inspect
import json
import re
import typing
from functools import cache
from pathlib import Path
from types import NoneType

import pytest
from fastapi import FastAPI
from temporalio import activity, workflow

import strop
from strop.core import messages as m
from strop.core.search.moves import Merge, Propose, Run, Screened, name_of
from strop.server import openapi
from strop.server.app import create
from strop.workflows import calls
from strop.workflows.agent import AgentWorkflow
from strop.workflows.catalog import WORKFLOWS
from tests.helpers import reference

PACKAGE = Path(strop.__file__).parent
RELEASE = Path(__file__).parents[1] / "releases/0.1.0"


def classes_in(pattern):
    """The classes of every module whose source has the pattern."""
    for folder in (each for each in PACKAGE.iterdir() if each.is_dir() or each.suffix == ".py"):
        for path in folder.rglob("*.py") if folder.is_dir() else [folder]:
            if re.search(pattern, path.read_text()):
                module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
                yield from (each for _, each in inspect.getmembers(module, inspect.isclass))


@cache
def activities():
    members = (member for owner in classes_in("@activity.defn") for member in vars(owner).values())
    definitions = (activity._Definition.from_callable(each) for each in members if inspect.isfunction(each))
    return {definition.name: definition.fn for definition in definitions if definition}


def names(text):
    return set(text.split())


def test_activities():
    assert activities().keys() == names("""
        restore store_signals collect_signals survey announce publish revert hand_over route set_paused keep_edit
        mark_cycle diagnose decide search gate trial check rerun tell introspect run_errands isolation
    """)


def test_workflows_updates_and_queues():
    assert {workflow._Definition.from_class(each).name: each for each in WORKFLOWS.values()} == WORKFLOWS
    assert WORKFLOWS.keys() == names("""
        AgentWorkflow CycleWorkflow TrialWorkflow ErrandWorkflow CheckWorkflow DoctorWorkflow TellWorkflow
        IntrospectWorkflow RerunWorkflow
    """)
    agent = workflow._Definition.from_class(AgentWorkflow)
    assert agent.updates.keys() == names("register improve approve reject promote rollback pause resume")
    assert agent.queries.keys() == {"state"}
    assert (m.TASK_QUEUE, m.TRIAL_QUEUE, m.DELIVERY_QUEUE) == ("strop", "strop-trials", "strop-errands")


def test_checkpoint_keys():
    keys = [each.KEY for each in set(classes_in(r"\bKEY: ClassVar")) if "KEY" in vars(each)]
    assert len(keys) == len(set(keys))
    assert set(keys) >= names("""
        Carry Choice Course Decision Diagnosis Draft Evidence Growth Introspection Lessons Met Opening Progress Reply
        Rerun Sent Studied Talk Told
    """)


def test_error_types():
    errors = [each for each in classes_in(r'\bTYPE = "') if issubclass(each, Exception) and "TYPE" in vars(each)]
    assert {error.TYPE for error in errors} >= names("""
        StropError InputError NotFoundError RefusedError TooLargeError ModelError UnusableReplyError OverBudgetError
        OutageError BadRequestError InstallError StartError BusyError ConflictError StaleRoutingError
    """)


def test_move_digests():
    moves = [Run("c", ("a", "b")), Propose("c", ("a",)), Merge("c", "d"), Screened("c", True, "why")]
    assert [name_of(move, place) for place, move in enumerate(moves)] == [
        "966662550b9c26317714",
        "6c113bdd56b51940e558",
        "69d801443044df9cd509",
        "0d0173124a7bac146cb9",
    ]


def test_openapi_schemas_keep_their_names_and_their_fields():
    released = json.loads(gzip.decompress((RELEASE / "openapi.json.gz").read_bytes()))["components"]["schemas"]
    schemas = reference.openapi()["components"]["schemas"]
    for name, schema in released.items():
        assert schemas[name].get("properties", {}).keys() >= schema.get("properties", {}).keys(), name


def test_no_openapi_name_follows_its_class():
    generated = json.dumps(FastAPI.openapi(create(None)))
    renamed = json.loads(re.sub(r'(#/components/schemas/\w+)"', r'\1Renamed"', generated))
    renamed["components"]["schemas"] = {f"{name}Renamed": it for name, it in renamed["components"]["schemas"].items()}
    found = openapi._with_fixed_names(renamed)["components"]["schemas"].keys()
    unnamed = {name.removesuffix("Renamed") for name in found if name.endswith("Renamed") or "." in name}
    assert unnamed == {"HTTPValidationError", "ValidationError"}, "Name the others in strop/server/openapi.py."


@pytest.mark.parametrize(
    "call", [each for each in vars(calls).values() if isinstance(each, calls.Activity)], ids=lambda call: call.name
)
def test_a_typed_call_takes_and_returns_what_its_activity_does(call):
    hints = typing.get_type_hints(activities()[call.name])
    returns = hints.pop("return", NoneType)
    takes, *payload = hints.values()
    assert (call.takes, call.returns) == (takes, returns)
    assert payload == ([bytes] if call is calls.store_signals else [])
