"""How many of tau-bench's failed airline conversations does scanning find, and how many of its suspects failed?

python -m benchmarks.tau_scan FOLDER [--base-url URL [--read 40] [--seed 0]]

FOLDER is that of tau_airline.py, with the agent's policy.md. Neither the rules nor the judge see a reward. The rules
get each turn as a run. With URL, a Messages API, the judge also reads a random sample, each as one run.
"""

import argparse
import asyncio
import json
import os
import random
from itertools import pairwise, zip_longest
from pathlib import Path

from benchmarks.tau_airline import calls_of
from strop import allowlists
from strop.core.agent.manifest import manifest_of
from strop.core.agent.snapshot import File
from strop.core.diagnose import trouble
from strop.core.feedback.items import PASS_MARK, Run
from strop.core.messages import Ref
from strop.core.warning_signs import excess
from strop.engine.judge import Judge
from strop.llm.ledgers import MemoryLedger
from strop.llm.model_client import ModelClient

MANIFEST = """
name = "airline"
purpose = "Help an airline's customers to book, change and cancel reservations, as the policy allows."
may_change = {{"policy.md" = "prompt"}}
models = {{default = "{model}", base_url = "{url}", api_key_env = "BENCHMARK_API_KEY"}}
"""


def turns_of(row):
    messages = row["messages"]
    asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
    for start, end in pairwise([*asked, len(messages)]):
        turn = messages[start:end]
        answers = [message["content"] for message in turn if message["role"] == "assistant" and message["content"]]
        output, calls = answers[-1] if answers else None, calls_of({"messages": turn})
        yield Run(id=str(start), conversation="c", input=turn[0]["content"], output=output, tool_calls=calls)


def signs_of(row):
    turns = list(turns_of(row))
    return {
        sign
        for run, following in zip_longest(turns, turns[1:])
        for sign in trouble.signs(run) + (trouble.reaction(run, following) if following else [])
    }


async def judged(rows, options):
    text = MANIFEST.format(model=options.model, url=options.base_url)
    files = {"strop.toml": File(text.encode()), "policy.md": File((options.folder / "policy.md").read_bytes())}
    manifest = manifest_of(files)
    os.environ.setdefault("BENCHMARK_API_KEY", "unused")
    async with ModelClient(MemoryLedger(), Ref(workspace="default", agent="airline"), manifest, "scan") as model:
        runs = [Run(id="r", input=row["messages"][:1], output=row["messages"][1:]) for row in rows]
        grades = await asyncio.gather(*(Judge(model, manifest).read_run(run, files) for run in runs))
    return [grade.score < PASS_MARK for grade in grades]


def report(name, rows, marks):
    """The last column is the chance of doing as well by marking so many at random."""
    failed, marked = sum(row["reward"] < 1 for row in rows), sum(marks)
    found = sum(mark and row["reward"] < 1 for row, mark in zip(rows, marks, strict=True))
    luck = excess(found, marked, failed - found, len(rows) - marked)
    print(f"{name:24} {len(rows):4} {failed:6} {marked:6} {found:15} {luck:9.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base-url")
    parser.add_argument("--model", default="claude-sonnet-5-6")
    parser.add_argument("--read", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = [json.loads(line) for line in (options.folder / "runs.jsonl").read_bytes().splitlines() if line.strip()]
    print(f"{'':24} read failed marked marked, failed by chance")
    signs = [signs_of(row) for row in rows]
    report("any rule", rows, [bool(found) for found in signs])
    for sign in trouble.DESCRIPTIONS:
        report(f"  {sign}", rows, [sign in found for found in signs])
    if options.base_url:
        sample = random.Random(options.seed).sample(rows, min(options.read, len(rows)))
        with allowlists.for_one_user():
            report("the judge", sample, asyncio.run(judged(sample, options)))


if __name__ == "__main__":
    main()
