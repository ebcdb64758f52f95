-- The request or the activity that brought it, for the cycle's trace to link to.
alter table feedback add column traceparent text;
alter table outbox add column at timestamptz not null default clock_timestamp();

-- Each cycle's trace, and its root span, which is sent once: by whoever sets `closed`.
create table cycle_traces (
    workspace text not null,
    agent text not null,
    cycle integer not null,
    trace text not null,
    span text not null,
    began bigint not null, -- in nanoseconds
    -- Some of the feedback that it took up. A cancelled cycle gives that back, so it is noted at the start.
    causes json,
    closed boolean not null default false,
    primary key (workspace, agent, cycle)
);
create index cycle_traces_open on cycle_traces (workspace, agent) where not closed;

-- Totals for the metrics. They only rise, whatever becomes of the rows that were counted.
create table counters (
    workspace text not null,
    agent text not null,
    name text not null,
    labels text[] not null,
    value double precision not null,
    primary key (workspace, agent, name, labels)
);

create function count_up(text, text, text, text[], double precision) returns void language sql as $$
    insert into counters values ($1, $2, $3, $4, $5)
    on conflict (workspace, agent, name, labels) do update set value = counters.value + excluded.value
$$;

-- Triggers count in the transaction that makes the change, so an activity that runs twice counts once.
create function count_cycle() returns trigger language plpgsql as $$
begin
    if new.state = 'running' and old.state is distinct from 'running' then
        perform count_up(new.workspace, new.agent, 'cycles.started', '{}', 1);
    elsif new.state not in ('queued', 'running', 'waiting')
          and coalesce(old.state, 'queued') in ('queued', 'running', 'waiting') then
        perform count_up(new.workspace, new.agent, 'cycles.ended', array[new.state], 1);
        perform count_up(new.workspace, new.agent, 'cycles.duration', array[new.state],
                         greatest(extract(epoch from clock_timestamp() - new.started_at), 0));
    end if;
    return null;
end $$;
create trigger counted after insert or update of state on cycles for each row execute function count_cycle();

create function count_publish() returns trigger language plpgsql as $$
begin
    perform count_up(new.workspace, new.agent, 'publishes',
                     array[case when new.cycle is null then 'owner' else 'cycle' end], 1);
    return null;
end $$;
create trigger counted after insert on versions for each row execute function count_publish();

create function count_revert() returns trigger language plpgsql as $$
begin
    perform count_up(new.workspace, new.agent, 'reverts',
                     array[case when new.reverted_by = 'strop' then 'strop' else 'person' end], 1);
    return null;
end $$;
create trigger counted after insert on reverts for each row execute function count_revert();

-- The trials whose verdicts are counted, by their workflows' ids.
create table counted_trials (
    workspace text not null,
    agent text not null,
    child text not null,
    primary key (workspace, agent, child)
);

create index tallies_for_metrics on tallies (workspace) where name in ('feedback', 'runs', 'runs.crashed');

-- One row, for all workspaces: what the deployment is called in metrics, and when they are next to be exported.
create table metric_exports (
    workspace text primary key default '' check (workspace = ''),
    deployment text not null default gen_random_uuid(),
    since timestamptz not null default now(),
    due timestamptz not null default now()
);
insert into metric_exports default values;
