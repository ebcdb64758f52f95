"""Reading problems for the API and the pages. Shares come from running counts, and so cost the same at any size."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, date, datetime, time, timedelta

from strop.core.diagnose.prompt_context import shown
from strop.core.feedback.cases import Case
from strop.core.messages import Ref
from strop.core.problems import problem as rules
from strop.core.problems.problem import Problem, Releases
from strop.core.problems.views import RECENT_DAYS, SHOWN_DAYS, Attempt, Day, Detail, Example, Listed, OnVersion, Share
from strop.core.values import Json
from strop.store import cases, problems, suspicions
from strop.store.database import OWN, Db, key
from strop.store.query_helpers import rows_with

LONGEST_FIELD = 1_000
MOST_VERSIONS = 20
MOST_READ = 500  # items of feedback on one case


async def listed(db: Db, ref: Ref) -> list[Listed]:
    """The worst first."""
    known = rules.current(await problems.load(db, ref, with_cases=False))
    found = await _listed(db, ref, known, await problems.releases(db, ref)) if known else []
    return sorted(found, key=lambda each: rules.rank(each.status, each.severity, each.failures + each.suspected))


async def detail(db: Db, ref: Ref, number: int) -> Detail:
    """A merged problem's number gives the one that it became part of."""
    problem = rules.find(await problems.load(db, ref, with_cases=False), number, ref.agent, follow=True)
    releases = await problems.releases(db, ref)
    (entry,) = await _listed(db, ref, [problem], releases)
    days = await _Days.since(db, ref, SHOWN_DAYS, problem.id)
    return Detail(
        **dict(entry),
        examples=await _examples(db, ref, problem),
        days=[Day(day=day, **days.shares(problem.id, [day])) for day in days.with_runs],
        by_version=await _by_version(db, ref, problem.id, days),
        attempts=_attempts(problem, await _versions(db, ref), await _states(db, ref, problem)),
        seen_in=[sighting.cycle for sighting in problem.sightings],
        regression_cases=list(rules.standing(problem, releases).regression),
    )


async def _listed(db: Db, ref: Ref, known: Collection[Problem], releases: Releases) -> list[Listed]:
    rows = await db.fetch(
        f"""select id, suspected, first_seen, last_seen, unreported + (
                select coalesce(sum(reported), 0)::bigint from problem_days where {OWN} and problem = p.id
            ) as failures from problems p where {OWN} and id = any($3)""",
        *key(ref),
        [problem.id for problem in known],
    )
    counts, versions = {row["id"]: row for row in rows}, await _versions(db, ref)
    days, found = await _Days.since(db, ref, RECENT_DAYS), []
    for problem in known:
        now, attempts = rules.standing(problem, releases), _attempts(problem, versions, {})
        found.append(
            Listed(
                **counts[problem.id],
                **problem.model_dump(include={"summary", "severity", "where", "out_of_reach", "advice", "ignored"}),
                **days.shares(problem.id, days.with_runs),
                next=problem.next and now.status != "fixed",
                status=now.status,
                detail=now.detail,
                fixed_in=now.fixed_in,
                returned_in=now.returned_in,
                cycles=sorted({each.cycle for each in attempts if each.cycle}),
                versions=sorted({each.version for each in attempts if each.version and each.mends}),
            )
        )
    return found


class _Days:
    """Counts by name and day: of the agent, of all its problems together, and of each."""

    def __init__(self, start: datetime) -> None:
        self.start = start
        self._scanned: list[suspicions.Day] = []
        self._counts: Counter[tuple[object, str, date]] = Counter()
        self.with_runs: list[date] = []

    @classmethod
    async def since(cls, db: Db, ref: Ref, days: int, only: int | None = None) -> "_Days":
        start = datetime.combine(datetime.now(UTC).date() - timedelta(days=days - 1), time(), UTC)
        self = cls(start)
        query = f"select at, name, count from quality where {OWN} and grain = 86400 and at >= $3"
        for at, name, count in await db.fetch(query, *key(ref), int(start.timestamp())):
            self._counts["agent", name, datetime.fromtimestamp(at, UTC).date()] += count
        self._scanned = await suspicions.by_day(db, ref, start)
        for scanned in self._scanned:
            self._counts["agent", "read", scanned.day] += scanned.read
            self._counts["agent", "suspected", scanned.day] += scanned.suspected
        rows = await db.fetch(
            f"""select case when problem = coalesce($4, problem) then problem end as problem, day,
                       sum(reported - selected)::bigint as reported, sum(runs)::bigint as runs,
                       sum(drawn)::bigint as drawn
                from problem_days where {OWN} and day >= $3 group by 1, 2""",
            *key(ref),
            start.date(),
            only,
        )
        for row in rows:
            for name in ("reported", "runs", "drawn"):
                self._counts[row["problem"], name, row["day"]] += row[name]
                self._counts["all", name, row["day"]] += row[name]
        self.with_runs = sorted({day for whose, name, day in self._counts if (whose, name) == ("agent", "runs")})
        return self

    def scanned_on(self, version: int) -> tuple[int, int]:
        """How many of its runs the scan drew, and how many of those the judge suspects."""
        days = [each for each in self._scanned if each.version == version]
        return sum(each.read for each in days), sum(each.suspected for each in days)

    def shares(self, problem: int, days: Iterable[date]) -> dict[str, Share | None]:
        def total(whose: object, name: str) -> int:
            return sum(self._counts[whose, name, day] for day in days)

        unsorted = total("agent", "failures") - total("all", "reported")
        unsorted_drawn = total("agent", "suspected") - total("all", "drawn")
        return {
            "share": Share.of("reported", total("agent", "runs"), total(problem, "runs"), unsorted),
            "scan_share": Share.of("scan", total("agent", "read"), total(problem, "drawn"), unsorted_drawn),
        }


async def _by_version(db: Db, ref: Ref, problem: int, days: _Days) -> list[OnVersion]:
    rows = await db.fetch(
        f"""
        select version, traffic.runs, coalesce(own, 0) as own, failures - coalesce(sorted, 0) as unsorted,
               coalesce(own_drawn, 0) as own_drawn, coalesce(drawn, 0) as drawn from (
            select version, coalesce(sum(count) filter (where name = 'runs'), 0)::bigint as runs,
                   coalesce(sum(count) filter (where name = 'failures'), 0)::bigint as failures
            from quality where {OWN} and grain = 0 group by 1 order by 1 desc limit {MOST_VERSIONS}
        ) traffic left join (
            select version, sum(reported - selected)::bigint as sorted,
                   sum(runs) filter (where problem = $3)::bigint as own,
                   sum(drawn) filter (where day >= $4)::bigint as drawn,
                   sum(drawn) filter (where day >= $4 and problem = $3)::bigint as own_drawn
            from problem_days where {OWN} group by 1
        ) filed using (version) order by version
        """,
        *key(ref),
        problem,
        days.start.date(),
    )
    found = []
    for version, runs, own, unsorted, own_drawn, drawn in rows:
        read, suspected = days.scanned_on(version)
        found.append(
            OnVersion(
                version=version,
                share=Share.of("reported", runs, own, unsorted),
                scan_share=Share.of("scan", read, own_drawn, suspected - drawn),
            )
        )
    return found


async def _versions(db: Db, ref: Ref) -> dict[str, list[Json]]:
    """By snapshot."""
    rows = await db.fetch(
        f"""select version, snapshot, cycle,
                   exists (select from reverts where {OWN} and version = v.version) as reverted
            from versions v where {OWN} order by version""",
        *key(ref),
    )
    found = defaultdict(list)
    for row in rows:
        found[row["snapshot"]].append(row)
    return found


async def _states(db: Db, ref: Ref, problem: Problem) -> dict[int, str]:
    query = f"select cycle, state from cycles where {OWN} and cycle = any($3)"
    return {row[0]: row[1] for row in await db.fetch(query, *key(ref), [check.cycle for check in problem.checks])}


def _attempts(problem: Problem, versions: dict[str, list[Json]], states: dict[int, str]) -> list[Attempt]:
    return [
        Attempt(
            cycle=check.cycle,
            state=states.get(check.cycle or 0),
            version=version.get("version"),
            reverted=version.get("reverted", False),
            mends=check.mends,
        )
        for check in problem.checks
        if check.mends or check.aimed or check.cases
        for version in versions.get(check.snapshot) or [{}]
    ]


async def _examples(db: Db, ref: Ref, problem: Problem) -> list[Example]:
    found = []
    query = f"select cases -> name from problems, unnest($4::text[]) name where {OWN} and id = $3"
    members = [row[0] or {} for row in await db.fetch(query, *key(ref), problem.id, problem.examples)]
    known = await cases.by_id(db, ref, problem.examples)
    for name, member in zip(problem.examples, members, strict=False):
        if not (case := known.get(name)):
            continue
        report = await _report(db, ref, case)
        query = "select id, version, body from runs where (workspace, agent, id) = ($1, $2, $3)"
        failed = report["run"] if report else None if member.get("in_sandbox") else member.get("suspected_run")
        run = await db.fetchrow(query, *key(ref), failed)
        said = (run["body"] if run else {}) | (report["body"] if report else {})
        texts = {"input": case.input, "expected": case.expected, "output": said.get("output")}
        texts["comment"] = said.get("comment")
        authors = [*case.authors, *filter(None, [said.get("author")])]
        found.append(
            Example(
                case=name,
                run=run["id"] if run else None,
                version=(run or report or member).get("version"),
                suspected=not report and bool(member.get("suspected_run")),
                **{field: shown(value, authors, LONGEST_FIELD) for field, value in texts.items()},
            )
        )
    return found


async def _report(db: Db, ref: Ref, case: Case) -> Json:
    """One of its failures. The case holds only the latest word, which may be a good rating since a fix."""
    if case.failed_on is not None:
        return {"run": case.run, "version": case.failed_on, "body": {"output": case.output, "comment": case.comment}}
    return await db.fetchrow(
        f"""select run, version, body from (
                select * from {rows_with("feedback", "case_id", "$3")} f limit {MOST_READ}
            ) earliest where failure and not replaced order by seq desc limit 1""",
        *key(ref),
        case.id,
    )
