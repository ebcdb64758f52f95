"""An agent's runs, feedback and cases, and what is suspected of its runs."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice

from strop.core import messages as m
from strop.core.agent.manifest import Manifest
from strop.core.agent.snapshot import Files
from strop.core.diagnose import scanning, trouble
from strop.core.diagnose.scanning import Suspected, Suspicion
from strop.core.feedback.cases import Case, case_id, is_early, is_failure, with_feedback, with_suite
from strop.core.feedback.conversations import opening, with_history
from strop.core.feedback.items import PASS_MARK, Feedback, Run, SuiteCase, with_tool_calls
from strop.core.feedback.ratings import Rating, is_persons_rating
from strop.core.feedback.split import MANY_SUBJECTS, Split, answer_of
from strop.core.rollout import Crash
from strop.core.trial import sampling, weighting
from strop.core.trial.weighting import Origin, Served, Weighting
from strop.core.values import Json, chance, filed_under
from strop.engine.memory.runner import MemoryToolResults
from strop.importing import suite_of


def _calls(run: Run) -> list[Json]:
    return [call.model_dump(exclude_none=True) for call in run.tool_calls or ()]


def _is_answered(run: Run) -> bool:
    return None not in (run.input, run.output) and not run.error


class MemorySuspicions:
    """What rules and the judge make of runs. `now` is set by whoever has the judge read."""

    def __init__(self, runs: dict[str, Run]) -> None:
        self.of: dict[str, Suspicion] = {}
        self.now = datetime.now(UTC)
        self._runs = runs
        self._came: dict[str, datetime] = {}
        self._read: dict[str, datetime] = {}
        self._found: dict[str, datetime] = {}
        self._out_of_lottery: set[str] = set()
        self._turns: defaultdict[str, list[Run]] = defaultdict(list)

    def _change(self, name: str, at: datetime, **changes: Json) -> None:
        self.of[name] = replace(self.of.get(name) or Suspicion(name), **changes)
        if self.of[name].stands and _is_answered(self._runs[name]):
            self._found.setdefault(name, at)

    def add(self, manifest: Manifest, run: Run, at: datetime) -> None:
        self._came[run.id], marks = at, [(run, trouble.signs(run, manifest.abstentions))]
        if run.conversation:
            marks += scanning.reactions(self._turns[run.conversation], [run])
            self._turns[run.conversation].append(run)
        for marked, signs in marks:
            known = self.of[marked.id].signs if marked.id in self.of else ()
            self._change(marked.id, at, signs=tuple(dict.fromkeys([*known, *signs])))

    def rate(self, name: str, *, selected: bool) -> None:
        self._change(name, self.now, rated=True)
        if not selected:
            self._out_of_lottery.add(name)

    def standing(self, version: int) -> list[Suspicion]:
        """In the order found."""
        return [self.of[name] for name in self._found if self.of[name].stands and self._runs[name].version == version]

    def found(self, version: int, since: datetime | None) -> scanning.Found:
        own = [(self._came[name], self.of[name]) for name, run in self._runs.items() if run.version == version][::-1]
        drawn = [(at, each.score < PASS_MARK) for at, each in own if each.drawn and each.score is not None]
        return scanning.Found(
            sum(not since or self._found[each.run] > since for each in self.standing(version)),
            drawn[: scanning.RISE_RUNS],
            [(at, bool(each.signs)) for at, each in own[: scanning.RISE_RUNS]],
        )

    def _pool(self) -> list[Suspicion]:
        newest = max(self._came.values(), default=self.now)
        recent = [self.of[name] for name, at in self._came.items() if at > newest - scanning.POOL]
        return [each for each in recent if each.run not in self._out_of_lottery and _is_answered(self._runs[each.run])]

    async def used(self) -> tuple[int, int]:
        today = [name for name, at in self._read.items() if at > self.now - scanning.DAY]
        return len(today), sum(self.of[name].drawn for name in today)

    async def draw(self, most: int) -> list[str]:
        names = sorted((each.run for each in self._pool() if not each.drawn), key=partial(chance, "scan"))[:most]
        for name in self._read.keys() & names:
            self._change(name, self.now, drawn=True)
        return [name for name in names if name not in self._read]

    async def marked(self, most: int) -> list[str]:
        marked = [each.run for each in reversed(self._pool()) if each.signs and not each.rated]
        return [name for name in marked if name not in self._read][:most]

    async def run(self, name: str) -> Run | None:
        run = self._runs[name]
        turns = self._turns.get(run.conversation or "", [run])
        earlier = [(turn.input, turn.output) for turn in turns[: turns.index(run)] if _is_answered(turn)]
        return run.model_copy(update={"input": with_history(earlier, run.input)}) if earlier else run

    async def note(self, name: str, score: float | None, reason: str, *, drawn: bool) -> None:
        self._read[name] = self.now
        self._change(name, self.now, score=score, reason=reason, drawn=drawn)


class MemoryCases:
    """Cases are made from runs and feedback by the rules that the service uses, one item at a time."""

    def __init__(self) -> None:
        self.cases: dict[str, Case] = {}
        self.runs: dict[str, Run] = {}
        self.tool_results = MemoryToolResults()
        self.suspicions = MemorySuspicions(self.runs)
        self._served: dict[str, Served] = {}
        self._controlled: set[str] = set()
        self._compared: dict[str, Case] = {}  # the last trial's runs as cases, which remember their wording
        self._failures: list[int] = []  # the version of each
        self._rated: dict[str, tuple[Feedback, list[Json]]] = {}  # each case's latest rating, and its run's calls
        self._split = Split()
        self._subjects: set[str] = set()
        self._marks = m.Marks()
        self._conversations: dict[str, str | None] = {}  # by case, as its feedback named it
        self.diagnosed: Callable[[], tuple[int, int] | None] = lambda: None  # as in `Split`

    def set_suite(self, files: Files) -> None:
        self.set_rows(suite_of(files))

    def set_rows(self, suite: Iterable[SuiteCase]) -> None:
        rows = {case_id(row.input): row for row in suite}
        for case in [case for case in self.cases.values() if case.source == "suite" and case.id not in rows]:
            self._put(replace(case, retired=True))
        for name, row in rows.items():
            case = self._split.place(self.cases.get(name), row.input, row.conversation, None, row.expected)
            self._put(with_suite(case, row, "suite"))

    def add_run(self, manifest: Manifest, run: Run, at: datetime, *, controlled: bool = False) -> None:
        """`run` names its version. `controlled` says that another version had part of the traffic."""
        assert run.version is not None
        if self.runs.setdefault(run.id, run) is run:
            self._served.setdefault(run.id, Served(run.id, at, "other"))
            self.tool_results.add(_calls(run))
            self.suspicions.add(manifest, run, at)
            self._controlled |= {run.id} if controlled else set()
            if run.error:
                crash = Feedback(run=run.id, score=0, comment=run.error, rater_kind="rule")
                self.add_feedback(manifest, crash, run.version, at)

    def add_feedback(self, manifest: Manifest, item: Feedback, live: int, at: datetime) -> bool:
        """Return whether it is a failure."""
        run = self.runs.get(item.run or "")
        of_run = run.model_dump(include={"input", "output", "key", "conversation"}) if run else {}
        item = Feedback.model_construct(**of_run | item.model_dump(exclude_none=True))
        calls = _calls(run) if run else []
        version, failure = (run and run.version) or live, is_failure(manifest, item, calls if run else None)
        self._failures += [version] * failure
        if run and (failure or item.score is not None or item.corrects):
            self.suspicions.rate(run.id, selected=item.is_selected)
        served = self._served.get(name := item.run or f"feedback {len(self._served)}") or Served(name, at, "other")
        failed = failure and not item.is_selected
        outcome: weighting.Outcome = "crashed" if run and run.error else "failed" if failed else served.outcome
        self._served[name] = replace(served, outcome=outcome, case=None if item.input is None else case_id(item.input))
        if item.input is not None:
            self._split.diagnosed, of_version = self.diagnosed(), self._failures.count(version) if failure else 0
            early = failure and is_early(len(self._failures), of_version)
            study = early or bool(item.critical) or self._split.is_for_study(of_version)
            self._subjects |= {run.subject} if run and run.subject else set()
            self._split.many_subjects = len(self._subjects) >= MANY_SUBJECTS
            coming = item.input, item.conversation, run.subject if run else None, answer_of(item.expected, calls)
            case = self._split.place(self.cases.get(case_id(item.input)), *coming, study=study)
            self._put(with_feedback(case, item, failure=failure, version=version, tool_calls=calls))
            self._conversations.setdefault(case.id, item.conversation)
            if is_persons_rating(item) and item.output is not None and not item.is_selected:
                self._rated[case.id] = item, calls
        return failure

    def sample(self, manifest: Manifest) -> None:
        """Draw unrated runs as ordinary cases."""
        if not self.runs:
            return
        labelled = sum(c.held_out and not c.complaint and c.labelled for c in self._current())
        if most := sampling.size(manifest, labelled):
            answered = [run for run in self.runs.values() if _is_answered(run)]
            drawn = [
                sampling.Drawn(run.id, run.input, run.output, run.key, run.conversation, _calls(run), run.subject)
                for run in sorted(answered, key=lambda run: chance(run.id))[:most]
            ]
            for case in sampling.resample(self._split, self.cases, drawn, most, keep=True).values():
                self._put(case)

    def place_suspected(self, manifest: Manifest, version: int) -> None:
        """Give each suspected run's input its side of the split."""
        studied = 0
        for suspicion in self.suspicions.standing(version)[-scanning.MOST_STUDIED :]:
            run, early = self.runs[suspicion.run], scanning.is_early(manifest, studied)
            coming = run.input, run.conversation, run.subject, answer_of(None, _calls(run))
            case = self._split.place(self.cases.get(case_id(run.input)), *coming, study=early, unrated=True)
            self.cases[case.id], studied = case, studied + (not case.held_out)

    async def suspected(self, version: int) -> list[Suspected]:
        found = {}
        for suspicion in self.suspicions.standing(version)[-scanning.MOST_STUDIED :]:
            run = self.runs[suspicion.run]
            case = self.cases.get(case_id(run.input))
            if case and (studied := scanning.as_studied(case, suspicion, run.model_dump(exclude_none=True), version)):
                found[case.id] = studied
        return list(found.values())

    def _put(self, case: Case) -> None:
        if case != self.cases.get(case.id):
            self.cases[case.id] = case
            self._marks.held_out += case.held_out
            self._marks.critical += case.critical

    def _current(self) -> list[Case]:
        return [case for case in self.cases.values() if not case.retired]

    async def study(self, limit: int, until: int | None = None) -> list[Case]:
        study = (c for c in reversed(self.cases.values()) if not (c.held_out or c.retired))
        return [*islice(study if until is None else (c for c in study if c.seq <= until), limit)][::-1]

    async def unseen(self, *, after: int | None, with_expected: bool, limit: int) -> list[Case]:
        usable = [
            case
            for case in reversed(self.cases.values())
            if (case.held_out or (after is not None and case.seq > after))
            and not case.retired
            and (case.unrated or case.labelled or not with_expected)
        ]
        usable.sort(key=lambda case: case.unrated)
        return [case for side in (True, False) for case in [c for c in usable if c.complaint == side][:limit]]

    async def critical(self) -> list[Case]:
        return [case for case in self.cases.values() if case.critical and not case.retired]

    async def by_id(self, ids: Iterable[str]) -> dict[str, Case]:
        return {name: self.cases[name] for name in ids if name in self.cases}

    async def ratings(self, each: int) -> list[Rating]:
        drawn = [
            Rating.of(self.cases[name], item, calls, good=(item.score or 0) >= PASS_MARK)
            for name, (item, calls) in sorted(self._rated.items(), key=lambda rated: chance("rating", rated[0]))
            if not self.cases[name].retired
        ]
        return [rating for side in (True, False) for rating in [r for r in drawn if r.good == side][:each]]

    async def marks(self) -> m.Marks:
        return self._marks.model_copy(update={"cases": self._split.cases})

    async def served(self) -> Sequence[Served]:
        return weighting.recent([*reversed(self._served.values())][: weighting.WINDOW])

    async def strata(self, unseen: Sequence[Case], studied: Sequence[Case]) -> Weighting:
        def origin(name: str | None, case: Case) -> Origin:
            run = self.runs.get(name or "")
            talk = (run and run.conversation) or self._conversations.get(case.id) or opening(case.input)
            return Origin((run and run.subject) or "", filed_under(talk), bool(run and run.error))

        served, compared = await self.served(), []
        # As in the store, which reads where the studied cases came from only if that can matter.
        origins = {case.id: origin(case.run, case) for case in unseen}
        if any(origins[case.id].conversation for case in unseen if not case.held_out):
            origins |= {case.id: origin(case.run, case) for case in studied}
        earlier, self._compared = self._compared, {}
        for run in served[: weighting.MOST_COMPARED]:
            if known := self.runs.get(run.id) or self.cases.get(run.case or ""):
                case = earlier.get(run.id)
                case = case if case and case.input is known.input else Case(f"run {run.id}", known.input)
                compared.append((run.outcome, case))
                self._compared[run.id], origins[case.id] = case, origin(run.id, case)
        return Weighting.of(unseen, studied, served, compared, origins, by_side=True)

    async def production(self, version: int) -> tuple[int, int]:
        return sum(run.version == version for run in self.runs.values()), self._failures.count(version)

    async def steps_of(self, runs: Sequence[str]) -> dict[str, Json]:
        known = [self.runs[name].model_dump(exclude_none=True) for name in runs if name in self.runs]
        steps = {run["id"]: with_tool_calls(run.get("steps"), run.get("tool_calls")) for run in known}
        return {name: taken for name, taken in steps.items() if taken is not None}

    async def without_input(self, cycle: int, version: int) -> list[Case]:
        """Only the service grades the results of skills."""
        return []

    async def count_without_input(self, cycle: int) -> int:
        return sum(run.outcome != "other" and run.case is None for run in self._served.values())

    async def crashes(self, version: int, manifest: Manifest, most: int) -> list[Crash]:
        found = {
            case_id(run.input): Crash(seq, run.input, run.error, run.id in self._controlled)
            for seq, run in enumerate(self.runs.values(), 1)
            if run.error and run.version == version
        }
        return sorted(found.values(), key=lambda crash: -crash.seq)[:most]

    async def errors_since(self, version: int, after: int) -> list[str]:
        return [run.error for run in [*self.runs.values()][after:] if run.error and run.version == version]
