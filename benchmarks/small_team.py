"""A simulated month of a small team: 30 runs and 3 thumbs-down a day, no suite and no expected answers.

    python benchmarks/small_team.py --seeds 20 [--first-seed 0] [--unrated 0] [--patch NAME] [--json]

The engine makes the cases and runs the trials, on in-memory ports. The traffic, the agent and the judge are simulated:

- The agent has one flaw, which spoils some of its answers. Besides, any run of either version may slip.
- Most thumbs-down fall on bad answers, and the rest on any. Other bad answers go unrated.
- One patch is proposed when the trigger first fires, and waits for the rest of the month.
- The judge is asked in both orders. It errs at random, likes the first place, and is steadily wrong on some cases.
"""

import argparse
import asyncio
import gc
import json
import random
import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from statistics import median, quantiles

from strop.core import messages as m
from strop.core.agent.manifest import manifest_of
from strop.core.agent.snapshot import File
from strop.core.feedback.items import Feedback, Run
from strop.core.trial import sampling
from strop.engine.memory import MemoryAgent
from strop.errors import UnusableReplyError

START = datetime(2026, 1, 1, tzinfo=UTC)
DAYS, RUNS, THUMBS_DOWN = 30, 30, 3
SLIPS = 0.02
GROUNDLESS = 0.1  # of thumbs-down
JUDGE_RIGHT, JUDGE_PREJUDICED, JUDGE_TIES, JUDGE_LIKES_FIRST = 0.85, 0.03, 0.7, 0.65

MANIFEST = """
name = "helper"
purpose = "Help."
entry = "agent.py:answer"
scorer = "judge"
may_change = {"prompt.md" = "prompt"}
models = {default = "simulated"}
"""
PATCHED = File(b"Help more.")


@dataclass(frozen=True)
class Patch:
    name: str
    flawed: float  # the share of traffic that the flaw spoils
    fixes: float  # the share of that which the patch mends
    breaks: float = 0.0  # the share of other traffic that it spoils

    @property
    def gain(self):
        return (self.flawed * self.fixes - (1 - self.flawed) * self.breaks) * (1 - SLIPS)


PATCHES = (
    Patch("real fix", flawed=0.2, fixes=0.9),
    Patch("real fix, 10% flaw", flawed=0.1, fixes=0.9),
    Patch("half a fix", flawed=0.2, fixes=0.5),
    Patch("no change", flawed=0.2, fixes=0),
    Patch("harmful", flawed=0.2, fixes=0.9, breaks=0.35),
    Patch("harmful, 10% flaw", flawed=0.1, fixes=0.9, breaks=0.2),
    Patch("barely harmful, 10% flaw", flawed=0.1, fixes=0.9, breaks=0.12),
)


class Month:
    """A request is a number. An answer says whether it is sound, beside a random number that stands for its words."""

    runs = RUNS

    def __init__(self, patch, seed, unrated=None, more=""):
        more += "" if unrated is None else f"trial = {{unrated = {unrated}}}"
        files = {"strop.toml": File((MANIFEST + more).encode()), "agent.py": File(b""), "prompt.md": File(b"Help.")}
        self.manifest, self.agent = manifest_of(files), MemoryAgent(files, self._answer, model=self)
        self.patch, self.seed, self.random = patch, seed, random.Random(seed)
        self.flawed, self.prejudiced, self.answered = {}, {}, {}
        self.sample_due = 0

    async def play(self):
        """The verdict at the end, and the day that it came on."""
        for day in range(1, DAYS + 1):
            self._rate(day, self._serve(day, self.patch.flawed))
            if day * THUMBS_DOWN < self.manifest.trigger.failures:
                continue
            if day * RUNS >= self.sample_due:
                self.agent.cases.sample(self.manifest)
                self.sample_due = sampling.next_due(day * RUNS)
            judgement = await (self.agent.retry() if self.agent.waiting else self._propose())
            if judgement and judgement.verdict != "unsure":
                return judgement.verdict, day
        return "unsure", DAYS

    async def _propose(self):
        snapshot = await self.agent.history.save(self.agent.files | {"prompt.md": PATCHED})
        proposal = (await self.agent.cycle(m.Plan(snapshot=snapshot))).proposal
        await self.agent.offer(proposal)
        return proposal.judgement

    def _chance(self, share):
        return self.random.random() < share

    def _serve(self, day, flawed):
        cases, now, today = self.agent.cases, START + timedelta(days=day), []
        for number in range(self.runs):
            request = self._request((self.seed * DAYS + day) * self.runs + number)
            self.flawed[request] = self._chance(flawed)
            self.prejudiced[request] = self._chance(JUDGE_PREJUDICED)
            today.append(Run(id=str(request), version=1, input=request, output=self._answer(self.agent.files, request)))
            cases.add_run(self.manifest, today[-1], now)
        return today

    def _request(self, number):
        return number

    def _rate(self, day, today):
        cases, now = self.agent.cases, START + timedelta(days=day)
        for _ in range(THUMBS_DOWN):
            grounds = [] if self._chance(GROUNDLESS) else [run for run in today if not run.output[0]]
            today.remove(run := self.random.choice(grounds or today))
            cases.add_feedback(self.manifest, Feedback(run=run.id, score=0), 1, now)

    def _answer(self, files, request):
        """No two answers are the same words, so the judge is always asked."""
        sound = not self.flawed[request]
        if files["prompt.md"] == PATCHED:
            sound = not self._chance(self.patch.breaks) if sound else self._chance(self.patch.fixes)
        answer = [sound and not self._chance(SLIPS), self.random.random()]
        self.answered[json.dumps(answer)] = request
        return answer

    async def ask(self, task, system, user, schema, **_):
        """The `Model` port, as the judge."""
        shown = {name: json.loads(text) for name, text in re.findall(r'<data name="(\w+)">\n(.*)', user[0])}
        if "answer" in shown:  # a grade, for the judge's record, which takes no part in this simulation
            raise UnusableReplyError("this judge only compares")
        fit = [self.answered.get(json.dumps(shown[side])) == shown["input"] for side in ("first", "second")]
        if not all(fit):  # the check of the scorer sends answers that were not written for this request
            return schema(explanation="", winner="first" if fit[0] else "second")
        return schema(explanation="", winner=self._winner(shown["input"], shown["first"], shown["second"]))

    def _winner(self, request, first, second):
        if self.prejudiced[request]:  # the worse answer, or the same one of two equals in either order
            return "first" if first < second else "second"
        if first[0] != second[0] and self._chance(JUDGE_RIGHT):
            return "first" if first[0] else "second"
        return "tie" if self._chance(JUDGE_TIES) else "first" if self._chance(JUDGE_LIKES_FIRST) else "second"


def measure(patch, seeds, unrated=None):
    ends = [asyncio.run(Month(patch, seed, unrated).play()) for seed in seeds]
    days = [day for verdict, day in ends if verdict == "better"]
    return {
        "patch": patch.name,
        "gain": round(patch.gain * 100, 1),
        "months": len(ends),
        **{verdict: sum(end == verdict for end, _ in ends) for verdict in ("better", "unsure", "worse")},
        "median_day": median(days) if days else None,
        "ninth_decile_day": quantiles(days, n=10, method="inclusive")[-1] if len(days) > 1 else None,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--unrated", type=int, help="`trial.unrated`; 0 turns sampling off")
    parser.add_argument("--patch", action="append", choices=[patch.name for patch in PATCHES], help="default: all")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    gc.freeze()  # with the next line, a month takes less time
    gc.set_threshold(200_000)
    chosen = [patch for patch in PATCHES if patch.name in (options.patch or [patch.name])]
    rows = [measure(patch, seeds, options.unrated) for patch in chosen]
    if options.json:
        print(json.dumps(rows, indent=2))
        return
    print("| Patch | True gain, points | `better` | `unsure` | `worse` | Day of `better`: median, 9 in 10 |")
    print("|---|---|---|---|---|---|")
    for row in rows:
        day = f"{row['median_day']:.0f}, {row['ninth_decile_day']:.0f}" if row["ninth_decile_day"] else ""
        print(f"| {row['patch']} | {row['gain']:+} | {row['better']} | {row['unsure']} | {row['worse']} | {day} |")


if __name__ == "__main__":
    main()
