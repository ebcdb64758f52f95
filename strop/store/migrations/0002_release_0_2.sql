-- Routing changes first, and perhaps while no worker runs. The lesson and the cases follow, and then it is settled.
alter table reverts add fault boolean not null default true, add settled boolean not null default true,
    -- It was for crashes. The log's entry `rechecked` then says whether the version was at fault.
    add precaution boolean not null default false;
-- The revision that made another suite the live one, until the cases have followed it.
alter table agents add suite_due integer;

-- Of a run that crashed: digests of its subject and its input, which tell one user's retries from many users' crashes.
alter table exposures add crashed_subject text, add crashed_input text;

-- Feedback that was counted as a run, because the run that it names had not come. It is cleared when that comes.
alter table feedback add column early boolean not null default false;
create index feedback_early on feedback (workspace, agent, seq) where early;

alter table feedback
    -- Set when an unread item is looked at ahead of a backlog: whether it is a complaint about the rollout.
    add column urgent boolean,
    -- Why the item cannot be read, and the release of Strop that found so. It counts as digested, and as no failure.
    add column set_aside text,
    add column set_aside_by text;
create index feedback_urgent on feedback (workspace, agent, digested, seq) where urgent;
create index feedback_set_aside on feedback (workspace, agent, set_aside_by, seq) where set_aside_by is not null;

-- It rates a run that was picked for how it went (`Feedback.is_selected`), and so is no sample of traffic.
alter table feedback add column selected boolean not null default false;

-- Of an owner's version that was merged with what Strop had learned: the snapshot of the folder as it was sent.
alter table versions add column sent text;

-- The snapshot of the folder that was last registered, if that made no version since the live one held it already.
alter table agents add column last_sent text;

-- An index of the reads in runs' `tool_calls`, for `shared` tools. A trial builds it when it first needs it.
create table tool_reads (
    workspace text not null,
    agent text not null,
    run text not null,
    place integer not null,
    seq bigint not null,
    rank integer not null,
    -- Of the agent, the tool and each argument. The result stays in the run.
    digests jsonb not null,
    primary key (run, workspace, agent, place),
    foreign key (run, workspace, agent) references runs (id, workspace, agent) on delete cascade
);
create index tool_reads_by_digest on tool_reads using gin (digests jsonb_path_ops);

-- What shared and live tools answered in trials, so that every version and retry gets the same.
create table tool_results (
    workspace text not null,
    agent text not null,
    account text not null,
    key text not null,
    body json not null,
    at timestamptz not null default now(),
    primary key (workspace, agent, account, key)
);
create index tool_results_by_age on tool_results (at);

alter table spans
    -- A model call without its messages, which another span may report with them.
    add column bare boolean not null default false,
    -- Why the span gives no usable run, and the agent whose status says so.
    add column unused text,
    add column agent text;
create index spans_unused on spans (workspace, agent) where unused is not null;

-- Whether the run read a file or a prompt of its version. Null if its sender did not say.
alter table runs add column used_version boolean;

-- Pairs of a judged trial that a person compares blind, in the order of `place`.
create table spot_checks (
    workspace text not null,
    agent text not null,
    id text not null,
    trial text not null,
    place integer not null,
    -- The latest that held this trial.
    cycle integer not null,
    case_id text not null,
    judge text not null,
    proposal_side text not null,
    judged double precision,
    -- Null once they have been forgotten or have expired.
    texts json,
    choice text,
    at timestamptz not null default now(),
    answered_at timestamptz,
    primary key (workspace, agent, id),
    unique (workspace, agent, trial, place),
    unique (workspace, agent, trial, case_id)
);

-- A run that a rule marked, or that the judge has read. `seq`, `version` and `at` are the run's.
create table suspicions (
    workspace text not null,
    agent text not null,
    run text not null,
    seq bigint not null,
    version integer not null,
    at timestamptz not null,
    signs text[] not null default '{}',
    -- The lottery chose it, knowing nothing of how it went. Only such runs give a rate.
    drawn boolean not null default false,
    -- When the judge read it. It has no score if the judge could not grade it.
    read_at timestamptz,
    score double precision,
    reason text,
    -- When it came to be worth studying. Null if it has no answer, or if the judge read it and found it good.
    found_at timestamptz,
    -- Set when a cycle gives its input a side of the split.
    case_id text,
    suspected boolean not null generated always as (signs <> '{}' or coalesce(score < 0.5, false)) stored,
    primary key (run, workspace, agent),
    foreign key (run, workspace, agent) references runs (id, workspace, agent) on delete cascade
);
create index suspicions_in_order on suspicions (workspace, agent, seq) where suspected;
create index suspicions_drawn on suspicions (workspace, agent, at) where drawn;
create index suspicions_read on suspicions (workspace, agent, read_at) where read_at is not null;
create index suspicions_found on suspicions (workspace, agent, version, found_at) where found_at is not null;

-- How far the scanning of an agent with `[scan]` has come.
create table scans (
    workspace text not null,
    agent text not null,
    first_at timestamptz,
    begun_at timestamptz,
    ended_at timestamptz,
    traffic bigint not null default 0,
    trouble text,
    -- How often suspected failures have fired a cycle on this version, and when last.
    version integer not null default 0,
    fired integer not null default 0,
    fired_at timestamptz,
    primary key (workspace, agent)
);

-- The causes that diagnoses have found. A status is worked out from `body` and the versions, and is not stored.
create table problems (
    workspace text not null,
    agent text not null,
    id integer not null,
    body json not null,
    -- Apart from the body, since a list does not read them.
    cases json not null,
    -- How many of those fail with no report, and how many are only suspected.
    unreported integer not null default 0,
    suspected integer not null default 0,
    -- The routing's revision when its status was last logged.
    followed integer not null default 0,
    first_seen timestamptz not null default now(),
    last_seen timestamptz not null default now(),
    primary key (workspace, agent, id)
);

-- Each problem's failures by day in UTC, as of the latest diagnosis, so that no page reads the feedback itself.
create table problem_days (
    workspace text not null,
    agent text not null,
    problem integer not null,
    day date not null,
    version integer not null,
    reported bigint not null,
    -- Those of the reports that are about selected runs, and so are in no share.
    selected bigint not null,
    -- The runs that the others name.
    runs bigint not null,
    -- Runs of the scan's random part that the judge suspects.
    drawn bigint not null,
    primary key (workspace, agent, problem, day, version),
    foreign key (workspace, agent, problem) references problems on delete cascade
);
