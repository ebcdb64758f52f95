"""Drawing people's ratings at random."""

from strop.core.feedback.conversations import cut
from strop.core.feedback.items import PASS_MARK, Feedback
from strop.core.feedback.ratings import Rating, is_persons_rating
from strop.core.messages import Ref
from strop.store import cases, query_helpers
from strop.store.database import OWN, Db, key

WINDOW = 20_000  # the newest feedback that is drawn from

# A case counts once, by its latest rating. It keeps its ticket, so the sample changes only as the ratings do.
# PostgreSQL reads no field of a JSON value that holds a NUL.
_DRAW = rf"""
    select id, case_id, (select body from feedback f where (f.workspace, f.agent, f.id) = ($1, $2, drawn.id)) as body,
           (select body from runs r where (r.workspace, r.agent, r.id) = ($1, $2, drawn.run)) as run_body
    from (
        select * from (
            select distinct on (case_id) id, case_id, run, (told ->> 'score')::float8 >= $4 as good
            from (
                select id, seq, case_id, run, replace(body::text, '\u0000', '\ufffd')::json as told from feedback
                where {OWN} and seq > 0 and not (crash or outcome or replaced or selected) and grade is null
                order by seq desc limit {WINDOW}
            ) newest
            where case_id is not null and told ->> 'score' is not null
              and coalesce(told ->> 'rater_kind', 'person') = 'person' and id not like 'otlp-%'
              and (run is not null or told ->> 'output' is not null)
            order by case_id, seq desc
        ) latest where good = $3 order by md5(case_id) limit $5
    ) drawn order by md5(case_id)
"""


async def sample(db: Db, ref: Ref, each: int) -> list[Rating]:
    found = []
    query = f"select * from {query_helpers.within(_DRAW, cases.SAMPLE_BYTES, 'body', 'run_body')} drawn"
    for good in (True, False):
        rows = await db.fetch(query, *key(ref), good, PASS_MARK, each)
        known = await cases.by_id(db, ref, [row["case_id"] for row in rows])
        for row in rows:
            case, body, run = known.get(row["case_id"]), row["body"], row["run_body"] or {}
            turn = cut(body.get("input"))
            item = Feedback.model_construct(**{"output": turn[1] if turn else run.get("output")} | body)
            if case and not case.retired and item.output is not None and is_persons_rating(item):
                found.append(Rating.of(case, item, run.get("tool_calls", ()), good=good))
    return found
