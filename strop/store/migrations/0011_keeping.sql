alter table agents add column archived_at timestamptz;

-- Retention, in seconds. Null is for ever.
alter table workspaces add column keep_runs double precision, add column keep_feedback double precision;

-- One row, for all workspaces: when the next sweep is due.
create table sweeps (
    workspace text primary key default '' check (workspace = ''),
    due timestamptz not null default now()
);
insert into sweeps default values;

-- A sweep finds rows by their age, so that it never visits an agent that has none to give.
alter table scores add column at timestamptz not null default now();
alter table model_replies add column at timestamptz not null default now();
alter table exposures add column at timestamptz not null default now();
create index scores_by_age on scores (at);
create index model_replies_by_age on model_replies (at);
create index exposures_by_age on exposures (at);
create index model_calls_by_age on model_calls (at);
create index errands_by_age on errands (created_at) where state <> 'pending' and kind not in ('git', 'introspection');
create index quality_by_day on quality (at) where grain = 86400;
create index histories_by_age on histories (workspace, closed_at);
-- The condition always holds. It keeps other queries off this index while statistics are stale.
create index feedback_by_age on feedback (workspace, created_at) where created_at < 'infinity';

-- It is past its retention, and stays for the feedback about it. No sweep looks at it again until some of that goes.
alter table runs add column spared boolean not null default false;
create index runs_by_age on runs (workspace, created_at) where not spared;

-- Cases outlive the runs and feedback that they came from. This is how `strop forget` then finds them.
create table case_subjects (
    workspace text not null,
    -- A digest of the name.
    subject text not null,
    agent text not null,
    case_id text not null,
    primary key (workspace, subject, agent, case_id)
);

-- `strop forget` may blank the files of a candidate that no version holds. Its snapshot keeps its name.
alter table snapshots add column blanked boolean not null default false;

create function may_be_forgotten() returns trigger language plpgsql as $$
begin
    if current_setting('strop.forgetting', true) is distinct from 'on' then
        raise exception '% cannot be changed once written', tg_table_name;
    end if;
    return coalesce(new, old);
end $$;

drop trigger immutable on files;
drop trigger immutable on snapshots;
create trigger immutable before update or delete on files for each row execute function may_be_forgotten();
create trigger immutable before update or delete on snapshots for each row when (not old.blanked)
execute function may_be_forgotten();

-- If the very same folder is sent again, it must be stored as it was sent.
create function replace_blanked() returns trigger language plpgsql as $$
begin
    update snapshots set tree = new.tree, blanked = false
    where (workspace, hash) = (new.workspace, new.hash) and blanked;
    return new;
end $$;
create trigger unblanked before insert on snapshots for each row execute function replace_blanked();
