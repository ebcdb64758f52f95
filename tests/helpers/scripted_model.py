"""Scripted replies for the three steps of a cycle, to serve through `ModelServer`."""

import json
import re

from strop.engine.prompting import instructions

STEPS = ("analysis", "judge", "mechanic", "grade", "compare", "result", "scan")


def step_of(request):
    """Which of Strop's prompts this is, by its first clause, which 0.1.0's share. None for the agent's own call."""
    return next((step for step in STEPS if re.split("[.,]", instructions(step))[0] in request.text), None)


def section(request, name):
    """The rows, or the one value, that the request quotes under this name."""
    found = re.search(rf'<data name="{name}">\n(.*?)\n</data>', request.text, re.DOTALL)
    return [json.loads(line) for line in found[1].split("\n")] if found else []


def one_cause(request):
    cause = {
        "summary": "A whole kind of input is not handled.",
        "severity": "high",
        "where": "the agent",
        "assumption": "No such input comes.",
        "evidence": "Every failure is of that kind.",
        "cases": [failure["id"] for failure in section(request, "failures")],
    }
    return {"causes": [cause], "unexplained": ""}


def repair(confidence=0.9, **edits):
    """A mechanic's reply. Each keyword is a list of edits, which need no `reason`."""
    lists = {way: [{"reason": "handle that kind", **edit} for edit in listed] for way, listed in edits.items()}
    return {"explanation": "Handle the missing kind of input.", "confidence": confidence, "question": "", **lists}


def scripted(mechanic=None, *, agent=None, **others):
    """A `respond` function. Each step's reply is a value or a function of the request.

    Unless they are given, the analysis finds one cause behind all failures, and wants it fixed. With a `judge`, it
    leaves that decision open.
    """
    change = {"reason": "The failures agree.", "outcome": "change", "causes": [1], "advice": ""}
    analysis = one_cause if "judge" in others else lambda request: one_cause(request) | {"worth_fixing": [1]}
    replies = {"analysis": analysis, "judge": change, "mechanic": mechanic, None: agent, **others}

    def respond(request):
        reply = replies[step_of(request)]
        return reply(request) if callable(reply) else reply

    return respond


def asked(server, step):
    return [request for request in server.requests if step_of(request) == step]
