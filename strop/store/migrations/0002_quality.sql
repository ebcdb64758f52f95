-- Counts of runs and ratings by time, so that no plot reads the rows themselves.
create table quality (
    workspace text not null,
    agent text not null,
    -- The length of the slot in seconds, or 0 for a version's whole life.
    grain integer not null,
    -- Its start, in seconds since 1970.
    at bigint not null,
    version integer not null,
    name text not null check (name in ('runs', 'good', 'failures')),
    count bigint not null,
    primary key (workspace, agent, grain, at, version, name)
);

-- The time at which `quality` counts it: its run's, or else its own. Null if it rates nothing.
alter table feedback add column counted_at timestamptz;

-- The slots that a moment falls in. Seconds are kept for an agent's first hour only.
create function slots(moment timestamptz, born timestamptz) returns table (grain integer, at bigint)
language sql stable as $$
    select grain, coalesce(floor(extract(epoch from moment))::bigint / nullif(grain, 0) * grain, 0)
    from unnest('{0, 1, 60, 3600, 86400}'::integer[]) grain
    where grain <> 1 or moment between born and born + interval '1 hour'
$$;

create function count_runs() returns trigger language plpgsql as $$
begin
    insert into quality
    select workspace, agent, grain, at, version, 'runs', sum(count)
    from (select workspace, agent, version, created_at as moment, count(*) from added group by 1, 2, 3, 4) batch
    join agents using (workspace, agent), slots(moment, agents.created_at)
    group by 1, 2, 3, 4, 5 order by 1, 2, 3, 4, 5
    on conflict (workspace, agent, grain, at, version, name) do update set count = quality.count + excluded.count;
    return null;
end $$;

create trigger counted after insert on runs referencing new table as added
for each statement execute function count_runs();

-- The model calls that have ended, by day in UTC.
create table spending (
    workspace text not null,
    agent text not null,
    day date not null,
    tokens bigint not null,
    -- Those of the tokens that `cost` leaves out, since their model's price is not known.
    unpriced bigint not null,
    cost double precision not null,
    primary key (workspace, agent, day)
);

create function count_call() returns trigger language plpgsql as $$
begin
    insert into spending as s values (
        new.workspace, new.agent, (new.at at time zone 'UTC')::date,
        new.tokens, case when new.cost is null then new.tokens else 0 end, coalesce(new.cost, 0)
    )
    on conflict (workspace, agent, day) do update
    set tokens = s.tokens + excluded.tokens, unpriced = s.unpriced + excluded.unpriced, cost = s.cost + excluded.cost;
    return null;
end $$;

create trigger counted after update on model_calls for each row
when (old.held_until is not null and new.held_until is null) execute function count_call();

-- What an agent's last survey found, for pages to show.
create table surveys (
    workspace text not null,
    agent text not null,
    -- How many stages a rollout of the live version has.
    stages integer not null,
    -- The cycle whose proposal waits for a person.
    asks integer,
    gauges json not null,
    at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent)
);

create index cycles_open on cycles (workspace, agent) where state in ('queued', 'running', 'waiting');
create index reverts_by_time on reverts (workspace, created_at);
