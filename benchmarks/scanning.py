"""A simulated month in which few bad answers are reported, with and without `[scan]`.

    python benchmarks/scanning.py --seeds 20 [--first-seed 0] [--row NAME] [--json]

The engine scans, fires, diagnoses, searches and gates, on in-memory ports. The agent, and the judge of a pair of
answers, are those of small_team.py. The rest is simulated too:

- There are 40 runs a day. One bad answer in twenty gets a thumbs-down. No rule can tell a bad answer.
- The judge of a single run is right with a fixed chance, on good and bad answers alike.
- The analyst and the mechanic find the flaw only if they are shown three failures that truly have it.
- A judge that guesses does so on runs and on pairs.
"""

import argparse
import asyncio
import gc
import json
import re
from dataclasses import dataclass
from datetime import timedelta
from statistics import fmean, median

import small_team
from small_team import DAYS, PATCHED, START, Patch

from strop.core import triggers
from strop.core.feedback.items import Feedback
from strop.core.trial import sampling

RUNS, REPORTED, INSTANCES = 40, 1 / 20, 3
FIX = Patch("real fix", flawed=0.15, fixes=0.9)
HARMFUL = Patch("harmful", flawed=0.15, fixes=0.9, breaks=0.25)
BARELY_HARMFUL = Patch("barely harmful", flawed=0.15, fixes=0.9, breaks=0.18)


@dataclass(frozen=True)
class Row:
    name: str
    patch: Patch
    right: float | None  # the chance that the scanning judge is right, or None with no `[scan]`
    guesses_pairs: bool = False
    begins: int = 1  # the day on which the flaw first shows


ROWS = (
    Row("no scan", FIX, None),
    Row("85% judge", FIX, 0.85),
    Row("85% judge, flaw from day 18", FIX, 0.85, begins=18),
    Row("85% judge, no flaw", FIX, 0.85, begins=DAYS + 1),
    Row("guessing scan, harmful patch", HARMFUL, 0.5),
    Row("guessing judge, harmful patch", HARMFUL, 0.5, guesses_pairs=True),
    Row("guessing judge, barely harmful patch", BARELY_HARMFUL, 0.5, guesses_pairs=True),
)


class Month(small_team.Month):
    runs = RUNS

    def __init__(self, row, seed):
        super().__init__(row.patch, seed, more="" if row.right is None else "scan = {runs_per_day = 50}")
        self.row, self.day = row, 0
        self.grades_right = 0.5 if row.guesses_pairs else small_team.JUDGE_RIGHT
        self.agent.clock = lambda: START + timedelta(days=self.day)

    async def play(self):
        """The days of the first proposal and of `better`, if there are any, and the number of cycles."""
        agent, reported, proposed = self.agent, 0, None
        while self.day < DAYS and agent.live == 1:
            self.day += 1
            for run in self._serve(self.day, self.patch.flawed if self.day >= self.row.begins else 0):
                if not run.output[0] and self._chance(REPORTED):
                    agent.feedback(Feedback(run=run.id, score=0))
                    reported += 1
            readings = triggers.of_failures(self.manifest.trigger, [triggers.Failures(reported)]), await agent.scan()
            if agent.waiting and self.day * RUNS >= self.sample_due:
                agent.cases.sample(self.manifest)
                self.sample_due = sampling.next_due(self.day * RUNS)
            await agent.retry()
            if agent.live == 1 and triggers.combined(readings).due:
                await agent.on_trigger()
                reported = 0
                proposed = proposed or (self.day if agent.history.proposals else None)
        return proposed, self.day if agent.live > 1 else None, agent.cycles

    def _request(self, number):
        """A word of its own, since a proposer is shown few of the cases that have no words."""
        return "".join("bcdfghjklm"[int(digit)] for digit in str(number))

    async def ask(self, task, system, user, schema, *, check=None, **_):
        sections = dict(re.findall(r'<data name="(\w+)">\n(.*?)\n</data>', "\n".join(user), re.DOTALL))
        if "failures" in sections:
            failures = [json.loads(line) for line in sections["failures"].splitlines()]
            reply = schema.model_validate(self._study(task, [f for f in failures if self.flawed[f["input"]]]))
            await check(reply)
            return reply
        if answer := sections.get("answer"):  # only the scan shows the instructions
            is_right = self._chance(self.row.right if "instructions" in sections else self.grades_right)
            is_sound = self.answered.get(answer) == json.loads(sections["input"]) and json.loads(answer)[0]
            return schema(explanation="So it seems.", score=float(is_sound == is_right))
        return await super().ask(task, system, user, schema)

    def _study(self, task, instances):
        is_found = len(instances) >= INSTANCES
        if task == "analysis":
            cause = dict.fromkeys(("summary", "where", "assumption", "evidence"), "the flaw") | {"severity": "high"}
            causes = [cause | {"cases": [failure["id"] for failure in instances]}] * is_found
            return {"causes": causes, "worth_fixing": [1] * is_found}
        rewrite = {"file": "prompt.md", "text": PATCHED.text, "reason": "the flaw"}
        return {"explanation": "As the failures show.", "confidence": 0.9, "rewrites": [rewrite] * is_found}

    def _winner(self, request, first, second):
        if self.row.guesses_pairs:
            return self.random.choice(("first", "second"))
        return super()._winner(request, first, second)


def measure(row, seeds):
    ends = [asyncio.run(Month(row, seed).play()) for seed in seeds]
    proposed, days = ([end[place] or DAYS + 1 for end in ends] for place in (0, 1))  # a month with none counts as 31
    return {
        "row": row.name,
        "months": len(ends),
        "proposed": sum(day <= DAYS for day in proposed),
        "median_proposal_day": median(proposed),
        "better": sum(day <= DAYS for day in days),
        "median_day": median(days),
        "mean_day": round(fmean(days), 1),
        "cycles": round(fmean(cycles for _, _, cycles in ends), 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--row", action="append", choices=[row.name for row in ROWS], help="default: all")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    gc.freeze()  # with the next line, a month takes less time
    gc.set_threshold(200_000)
    rows = [measure(row, seeds) for row in ROWS if row.name in (options.row or [row.name])]
    if options.json:
        print(json.dumps(rows, indent=2))
        return
    print("| Month | Proposed | `better` | Median day of the proposal, of `better` | Mean cycles |")
    print("|---|---|---|---|---|")
    for row in rows:
        days = row["median_proposal_day"], row["median_day"]
        day = ", ".join(f"{day:g}" if day <= DAYS else "none" for day in days)
        print(f"| {row['row']} | {row['proposed']} | {row['better']} | {day} | {row['cycles']} |")


if __name__ == "__main__":
    main()
