drop table case_subjects;

-- Cases outlive the runs and feedback that they came from. Each of those leaves a stub here when it expires, by which
-- `strop forget` tells whose a case is. Names and the answer are digests, or '' where there was none.
create table case_subjects (
    workspace text not null,
    agent text not null,
    case_id text not null,
    id text not null,
    subject text not null,
    author text not null,
    conversation text not null,
    -- It was feedback, and had not been corrected.
    rated boolean not null,
    -- What it held to be the right answer.
    answer text not null,
    primary key (workspace, agent, case_id, id)
);

-- When it was written, if only work under way reads it. The others are null, and stay.
alter table workings add column passing_since timestamptz;
create index workings_by_age on workings (passing_since) where passing_since is not null;

-- The last day on which it was saved, or a sweep found it in use.
alter table snapshots add column used_on date not null default current_date;
create index snapshots_by_age on snapshots (used_on);
drop trigger immutable on snapshots;
create trigger immutable before update of workspace, hash, tree, blanked or delete on snapshots
for each row when (not old.blanked) execute function may_be_forgotten();
