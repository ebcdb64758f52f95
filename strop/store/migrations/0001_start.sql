-- Users' values are `json`, not `jsonb`, which can hold neither \u0000 nor the order of keys.
--
-- Until PostgreSQL has analysed an agent's rows it expects one, and any index that begins with the agent looks as good
-- as the right one. So on the tables that grow with traffic, the primary key begins with the id, and each other index
-- has a condition that only its own queries imply, even one that always holds. To read all of an agent's runs, feedback
-- or cases, ask for `seq > 0`.

create table agents (
    workspace text not null,
    agent text not null,
    live integer,
    stable integer,
    revision integer not null default 0,
    paused boolean not null default false,
    created_at timestamptz not null default now(),
    archived_at timestamptz,
    primary key (workspace, agent)
);

-- Every routing that there has been, since a run may come long after the one that picked its version.
create table routings (
    workspace text not null,
    agent text not null,
    revision integer not null,
    live integer not null,
    stable integer not null,
    share integer not null,
    stage integer not null,
    by_run boolean not null,
    at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent, revision)
);

create table workspaces (
    workspace text primary key,
    -- The most that its agents' `publish.auto` may allow. Null is no cap.
    auto text[],
    -- Retention, in seconds. Null is for ever.
    keep_runs double precision,
    keep_feedback double precision
);

-- A token belongs to a workspace, and perhaps to one agent of it.
create table tokens (
    workspace text not null,
    agent text,
    id text not null,
    hash text not null unique,
    role text not null,
    name text not null,
    created_by text not null,
    created_at timestamptz not null default clock_timestamp(),
    revoked_at timestamptz,
    primary key (workspace, id)
);

-- The spans and evaluations of the last day's OpenTelemetry traces.
create table spans (
    workspace text not null,
    trace text not null,
    id text not null,
    response text,
    body json not null,
    at timestamptz not null default now(),
    primary key (workspace, trace, id)
);
create index spans_by_age on spans (workspace, at);
create index spans_by_response on spans (workspace, response) where response is not null;

create table watches (
    id bigint generated always as identity primary key,
    workspace text not null,
    agent text not null,
    path text not null,
    items bigint not null default 0,
    problem text,
    unique (workspace, agent, path)
);

-- The last write to each file that was dealt with.
create table watched_files (
    workspace text not null,
    watch bigint not null references watches on delete cascade,
    path text not null,
    stamp text not null,
    primary key (watch, path)
);

-- Counters stand apart from routing, so that intake never holds up a revert.
create table tallies (
    workspace text not null,
    agent text not null,
    name text not null,
    count bigint not null,
    primary key (workspace, agent, name)
);
create index tallies_for_metrics on tallies (workspace) where name in ('feedback', 'runs', 'runs.crashed');

create table files (
    workspace text not null,
    hash text not null,
    content bytea not null,
    primary key (workspace, hash)
);

create table snapshots (
    workspace text not null,
    hash text not null,
    tree jsonb not null,
    -- `strop forget` may blank the files of a candidate that no version holds. Its snapshot keeps its name.
    blanked boolean not null default false,
    -- The last day on which it was saved, or a sweep found it in use.
    used_on date not null default current_date,
    primary key (workspace, hash)
);
create index snapshots_by_age on snapshots (used_on);

create table reports (
    workspace text not null,
    agent text not null,
    version integer not null,
    snapshot text not null,
    report json not null,
    created_at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent, version, snapshot)
);

create table versions (
    workspace text not null,
    agent text not null,
    version integer not null,
    snapshot text not null,
    previous integer,
    cycle integer,
    unproven boolean not null,
    published_by text not null,
    -- Cases after this one cannot have shaped the version.
    cases_known integer not null,
    created_at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent, version),
    unique (workspace, agent, cycle),
    foreign key (workspace, agent) references agents,
    foreign key (workspace, snapshot) references snapshots,
    -- No version without its announcement.
    foreign key (workspace, agent, version, snapshot) references reports
);

create function refuse_change() returns trigger language plpgsql as $$
begin
    raise exception '% cannot be changed once written', tg_table_name;
end $$;

create trigger immutable before update or delete on versions for each row execute function refuse_change();

create table reverts (
    workspace text not null,
    agent text not null,
    version integer not null,
    reason text not null,
    reverted_by text not null,
    created_at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent, version),
    foreign key (workspace, agent, version) references versions
);
create index reverts_by_time on reverts (workspace, created_at);

create table runs (
    workspace text not null,
    agent text not null,
    id text not null,
    seq bigint generated always as identity,
    version integer not null,
    conversation text,
    -- It has an input and an output, and did not crash.
    answered boolean not null,
    body json not null,
    created_at timestamptz not null default now(),
    -- It is past its retention, and stays for the feedback about it. No sweep looks at it again until some of that goes.
    spared boolean not null default false,
    primary key (id, workspace, agent)
);
create index runs_answered on runs (workspace, agent, seq) where answered;
create index runs_by_conversation on runs (workspace, agent, conversation, seq) where conversation is not null;
-- Lists are read newest first. Text has no index, which would slow intake: a search reads a bounded stretch.
create index runs_unanswered on runs (workspace, agent, seq) where not answered;
create index runs_by_age on runs (workspace, created_at) where not spared;
create index runs_in_order on runs (workspace, agent, seq) where seq > 0;

create table feedback (
    workspace text not null,
    agent text not null,
    id text not null,
    seq bigint generated always as identity,
    run text,
    replaces text,
    -- A run that crashed stands here as a failure, though nobody sent it as feedback.
    crash boolean not null default false,
    -- It is the truth that a delayed check found, and so has no author.
    outcome boolean not null default false,
    -- Without an input of its own, it waits for the run that it names or the feedback that it replaces.
    has_input boolean not null,
    -- The version that it is about: its run's, or else the one that was live when it came.
    version integer not null,
    body json not null,
    created_at timestamptz not null default now(),
    -- Set when it is read:
    digested boolean not null default false,
    failure boolean not null default false,
    -- A result that stands as a failure only until a cycle grades it against its skill, and what that grading adds.
    ungraded boolean not null default false,
    grade json,
    case_id text,
    key text,
    author text,
    critical boolean not null default false,
    -- Only while the score has a floor.
    score double precision,
    replaced boolean not null default false,
    -- The cycle that took this failure up, or 0 if its version was reverted first.
    claimed_by integer,
    -- The time at which `quality` counts it: its run's, or else its own. Null if it rates nothing.
    counted_at timestamptz,
    -- The request or the activity that brought it, for the cycle's trace to link to.
    traceparent text,
    primary key (id, workspace, agent)
);
create index feedback_unread on feedback (workspace, agent, seq) where not digested;
create index feedback_critical on feedback (workspace, agent, claimed_by) where critical;
create index feedback_scored on feedback (workspace, agent, version, seq) where score is not null;
create index feedback_by_case on feedback (workspace, agent, case_id) where case_id is not null;
create index feedback_replacements on feedback (workspace, agent, replaces) where replaces is not null;
create index feedback_listed on feedback (workspace, agent, seq) where seq > 0;
create index feedback_failures_in_order on feedback (workspace, agent, seq) where failure and not crash;
create index feedback_about_run on feedback (workspace, agent, run, seq) where run is not null;
create index feedback_by_age on feedback (workspace, created_at) where created_at < 'infinity';
create index feedback_fresh on feedback (workspace, agent, claimed_by, created_at) where failure and not replaced;
create index feedback_graded on feedback (workspace, agent, claimed_by) where grade is not null;

-- The last reading of each trigger that looks at a window of runs or scores.
create table signs (
    workspace text not null,
    agent text not null,
    name text not null,
    version integer not null,
    -- Rows up to this `seq` have fired it once, and are not read again.
    spent bigint not null,
    due text,
    progress text not null,
    claimed_by integer,
    primary key (workspace, agent, name)
);

create table outcomes (
    workspace text not null,
    agent text not null,
    run text not null,
    -- Null while only the truth has come, and not its run.
    due_at timestamptz,
    -- When there is next something to do about it. Null once it is checked or given up.
    next_at timestamptz,
    -- The workflow has set its timer by this one.
    timed boolean not null default false,
    truth json,
    primary key (workspace, agent, run)
);
create index outcomes_open on outcomes (workspace, agent, next_at, run) where next_at is not null;

create table exposures (
    workspace text not null,
    agent text not null,
    run text not null,
    seq bigint generated always as identity,
    rollout integer not null,
    revision integer not null,
    share integer not null,
    on_new boolean not null,
    unit text not null,
    crashed boolean not null,
    readings jsonb not null,
    at timestamptz not null default now(),
    primary key (run, workspace, agent)
);
create index exposures_by_stage on exposures (workspace, agent, revision, seq) where revision > 0;
create index exposures_by_side on exposures (workspace, agent, rollout, on_new, seq) where rollout > 0;
create index exposures_by_age on exposures (at);

create table bets (
    workspace text not null,
    agent text not null,
    rollout integer not null,
    unit text not null,
    on_new boolean not null,
    share integer not null,
    feedback text not null,
    primary key (workspace, agent, rollout, unit)
);

create table outbox (
    id bigint generated always as identity primary key,
    workspace text not null,
    agent text not null,
    at timestamptz not null default clock_timestamp()
);

create table cases (
    workspace text not null,
    agent text not null,
    id text not null,
    seq integer not null,
    held_out boolean not null,
    source text not null,
    complaint boolean not null,
    critical boolean not null,
    retired boolean not null,
    has_expected boolean not null,
    failed_on integer,
    body json not null,
    primary key (id, workspace, agent)
);
create index cases_critical on cases (workspace, agent) where critical and not retired;
create index cases_listed on cases (workspace, agent, seq) where seq > 0;
create index cases_by_side on cases (workspace, agent, held_out, seq) where not retired and seq > 0;
create index cases_of_complaints on cases (workspace, agent, held_out, seq) where complaint and not retired;
create index cases_by_source on cases (workspace, agent, source, seq) where source <> 'feedback' and not retired;

-- The side of the split that each conversation is on, by its id and by its opening.
create table sides (
    workspace text not null,
    agent text not null,
    name text not null,
    held_out boolean not null,
    primary key (workspace, agent, name)
);

create table cycles (
    workspace text not null,
    agent text not null,
    cycle integer not null,
    state text not null,
    trigger text not null,
    -- How much had been sent when it began, so that a schedule can tell whether there is news.
    evidence bigint,
    step text not null default '',
    -- Why a step is being tried again.
    trouble text,
    reason text not null default '',
    proposal json,
    version integer,
    started_at timestamptz not null default clock_timestamp(),
    updated_at timestamptz not null default clock_timestamp(),
    -- What a queued cycle is to do, so that a workflow which starts from the records can still run it.
    plan json,
    primary key (workspace, agent, cycle)
);
create index cycles_open on cycles (workspace, agent) where state in ('queued', 'running', 'waiting');

-- The owner's last edit that had to wait for its announcement. It lapses once a version has this number.
create table waiting_edits (
    workspace text not null,
    agent text not null,
    version integer not null,
    -- Null once it has been given up.
    edit json,
    -- By the workflow's clock, so that a late attempt changes nothing.
    at timestamptz not null,
    primary key (workspace, agent)
);

-- What the steps of a cycle, a trial or a check hand on to each other. Histories carry only the scope.
create table workings (
    workspace text not null,
    agent text not null,
    scope text not null,
    name text not null,
    body json not null,
    -- When it was written, if only work under way reads it. The others are null, and stay.
    passing_since timestamptz,
    primary key (workspace, agent, scope, name)
);
create index workings_by_age on workings (passing_since) where passing_since is not null;

create table scores (
    workspace text not null,
    agent text not null,
    scope text not null,
    snapshot text not null,
    -- The case and what it expects, so that a corrected case is run again.
    case_key text not null,
    body json not null,
    -- A sweep finds rows by their age, so that it never visits an agent that has none to give.
    at timestamptz not null default now(),
    primary key (workspace, agent, scope, snapshot, case_key)
);
create index scores_by_age on scores (at);

create table lessons (
    workspace text not null,
    agent text not null,
    key text not null,
    fingerprint text not null,
    text text not null,
    created_at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent, key)
);
create index lessons_in_order on lessons (workspace, agent, created_at);

-- What worked, for the workspace's other agents to read.
create table successes (
    workspace text not null,
    agent text not null,
    version integer not null,
    text text not null,
    created_at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent, version)
);

create table log (
    workspace text not null,
    agent text not null,
    key text not null,
    seq bigint generated always as identity,
    event text not null,
    text text not null,
    actor text not null,
    version integer,
    cycle integer,
    at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent, key)
);
create index log_in_order on log (workspace, agent, seq);
create index log_by_cycle on log (workspace, agent, cycle, seq) where cycle is not null;
-- An entry whose `agent` is '' is about the workspace as a whole.
create index log_of_workspace on log (workspace, seq);

-- What budgets in tokens are counted from. A row is written before its call is sent.
create table model_calls (
    workspace text not null,
    agent text not null,
    id bigint generated always as identity primary key,
    account text not null,
    model text not null,
    -- An estimate of the prompt until the call ends, and for good if its worker dies.
    tokens bigint not null,
    cost double precision,
    -- While the call is under way: the tokens set aside for its reply, on a lease that its worker renews.
    held bigint not null,
    held_until timestamptz,
    at timestamptz not null default clock_timestamp()
);
create index model_calls_by_account on model_calls (account, workspace, agent);
create index model_calls_by_time on model_calls (workspace, agent, at) where at < 'infinity';
create index model_calls_by_age on model_calls (at);

create table model_replies (
    workspace text not null,
    agent text not null,
    account text not null,
    key text not null,
    body bytea not null,
    tokens bigint not null,
    cost double precision,
    at timestamptz not null default now(),
    primary key (workspace, agent, account, key)
);
create index model_replies_by_age on model_replies (at);

-- What channels and targets have yet to be told. A row stays once it is done, so that adding it again changes nothing.
create table errands (
    workspace text not null,
    agent text not null,
    seq bigint generated always as identity primary key,
    destination text not null,
    key text not null,
    kind text not null,
    payload json not null,
    state text not null default 'pending' check (state in ('pending', 'done', 'dropped')),
    attempts integer not null default 0,
    problem text,
    not_before timestamptz,
    -- While a worker is at it: a lease that the worker renews.
    held_until timestamptz,
    created_at timestamptz not null default clock_timestamp(),
    unique (workspace, agent, destination, key)
);
create index errands_pending on errands (workspace, agent, destination, seq) where state = 'pending';
create index errands_by_age on errands (created_at) where state <> 'pending' and kind not in ('git', 'introspection');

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
create index quality_by_day on quality (at) where grain = 86400;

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

-- The cases on which a cycle's proposal and the live version differed, as they stood at its latest trial.
create table differences (
    workspace text not null,
    agent text not null,
    cycle integer not null,
    kind text not null,
    place integer not null,
    body json not null,
    primary key (workspace, agent, cycle, kind, place)
);

-- Closed histories, which Temporal deletes. `history` is Temporal's protobuf, compressed with zlib.
create table histories (
    workspace text not null,
    agent text not null,
    id text collate "C" not null,
    workflow_id text not null,
    type text not null,
    status text not null,
    started_at timestamptz not null,
    closed_at timestamptz not null,
    events integer not null,
    history bytea not null,
    primary key (id, workspace, agent)
);
create index histories_by_start on histories (workspace, agent, started_at, id);
create index histories_by_workflow on histories (workspace, agent, workflow_id, started_at, id);
create index histories_by_close on histories (closed_at);
create index histories_by_age on histories (workspace, closed_at);
alter table histories alter history set storage external;

-- Why each candidate was made, for `strop why`. A later cycle may build on it, so it is found by its snapshot.
create table grounds (
    workspace text not null,
    agent text not null,
    snapshot text not null,
    cycle integer not null,
    body json not null,
    at timestamptz not null default clock_timestamp(),
    primary key (workspace, agent, snapshot, cycle)
);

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

-- One row, for all workspaces: what the deployment is called in metrics, and when they are next to be exported.
create table metric_exports (
    workspace text primary key default '' check (workspace = ''),
    deployment text not null default gen_random_uuid(),
    since timestamptz not null default now(),
    due timestamptz not null default now()
);
insert into metric_exports default values;

-- A browser's standing: first the code in a link, which works once, and then a cookie. Only hashes are kept.
create table sign_ins (
    workspace text not null,
    hash text primary key,
    kind text not null check (kind in ('link', 'cookie')),
    -- The hash of the token that it stands for, so that revoking the token ends it.
    token text not null,
    name text not null,
    expires_at timestamptz not null
);

-- One row, for all workspaces: when the next sweep is due.
create table sweeps (
    workspace text primary key default '' check (workspace = ''),
    due timestamptz not null default now()
);
insert into sweeps default values;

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

create function may_be_forgotten() returns trigger language plpgsql as $$
begin
    if current_setting('strop.forgetting', true) is distinct from 'on' then
        raise exception '% cannot be changed once written', tg_table_name;
    end if;
    return coalesce(new, old);
end $$;

create trigger immutable before update or delete on files for each row execute function may_be_forgotten();
create trigger immutable before update of workspace, hash, tree, blanked or delete on snapshots
for each row when (not old.blanked) execute function may_be_forgotten();

-- If the very same folder is sent again, it must be stored as it was sent.
create function replace_blanked() returns trigger language plpgsql as $$
begin
    update snapshots set tree = new.tree, blanked = false
    where (workspace, hash) = (new.workspace, new.hash) and blanked;
    return new;
end $$;
create trigger unblanked before insert on snapshots for each row execute function replace_blanked();
