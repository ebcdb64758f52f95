"""Try Strop's prompts on agents with planted faults, and print what each cycle did beside what it had to do.

    python benchmarks/planted_faults.py --base-url http://127.0.0.1:8089 [--model ID] [NAME ...]

Whatever answers at the address plays the analyst, the judge and the mechanic. A reader decides which are fixed.
"""

import argparse
import json
import time
import tomllib
from pathlib import Path

from service import running

from strop.core.agent.snapshot import File

PLANTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


def folder(agent, base_url, model):
    lines = [f"{key} = {json.dumps(agent[key])}" for key in ("name", "purpose")]
    lines += ['entry = "agent.py:answer"', "[may_change]"]
    lines += [f'"{path}" = "{kind}"' for path, kind in agent["may_change"].items()]
    lines += ["[models]", f'default = "{model}"', f'base_url = "{base_url}"', "[trigger]", "failures = 99"]
    lines += ["[budget]", f"runs = {200 if agent.get('runs') else 1}", agent.get("extra", "").replace("\\n", "\n")]
    texts = {"strop.toml": "\n".join(lines), **({} if agent.get("runs") else PLANTED["shared"]), **agent["files"]}
    return {path: File(text.encode()) for path, text in texts.items()}


def start(api, agent, base_url, model):
    name = api.register(folder(agent, base_url, model))["agent"]
    runs, feedback = [], []
    for score, rows in ((0, agent["bad"]), (1, agent["good"])):
        for text, output, *said in rows:
            steps = None if score else agent.get("steps")
            answered = None if score and agent.get("runs") else output or None
            runs.append({"id": text, "input": text, "output": answered, "steps": steps})
            feedback.append({"run": text, "score": score, **dict(zip(("comment", "author"), said, strict=False))})
    api.send_runs(name, runs)
    api.send_feedback(name, feedback)
    return api.improve(name)["cycle"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", default="claude-sonnet-5-6")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    agents = [agent for agent in PLANTED["agent"] if agent["name"] in options.names or not options.names]
    with running() as api:
        cycles = [start(api, agent, options.base_url, options.model) for agent in agents]
        for agent, number in zip(agents, cycles, strict=True):
            while (cycle := api.cycle(agent["name"], number))["state"] in ("queued", "running"):
                time.sleep(1)
            outcome = api.diff(agent["name"], cycle=number)["diff"] if cycle["proposal"] else cycle["reason"]
            print(f"## {agent['name']}\nMust: {agent['must']}\n{outcome}\n", flush=True)


if __name__ == "__main__":
    main()
