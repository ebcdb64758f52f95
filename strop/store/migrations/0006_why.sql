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
