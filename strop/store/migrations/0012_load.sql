-- Until PostgreSQL has analysed an agent's rows it expects one, and any index that begins with the agent looks as good
-- as the right one. So each index but the primary key has a condition that only its own queries state.
drop index runs_in_order;
create index runs_in_order on runs (workspace, agent, seq) where seq > 0;

drop index feedback_by_run;
drop index feedback_fresh;
create index feedback_fresh on feedback (workspace, agent, claimed_by, created_at) where failure and not replaced;
create index feedback_graded on feedback (workspace, agent, claimed_by) where grade is not null;

drop index cases_by_side;
create index cases_by_side on cases (workspace, agent, held_out, seq) where not retired and seq > 0;
create index cases_of_complaints on cases (workspace, agent, held_out, seq) where complaint and not retired;
create index cases_by_source on cases (workspace, agent, source, seq) where source <> 'feedback' and not retired;
