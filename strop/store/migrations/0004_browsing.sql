-- Lists are read newest first. Text has no index, which would slow intake: a search reads a bounded stretch.
create index runs_unanswered on runs (workspace, agent, seq) where not answered;
-- `seq > 0` always holds. It keeps the planner from walking this index for a look-up by id while statistics are stale.
create index feedback_listed on feedback (workspace, agent, seq) where seq > 0;
create index feedback_failures_in_order on feedback (workspace, agent, seq) where failure and not crash;
create index feedback_about_run on feedback (workspace, agent, run, seq) where run is not null;
create index cases_listed on cases (workspace, agent, seq) where seq > 0;
create index lessons_in_order on lessons (workspace, agent, created_at);
