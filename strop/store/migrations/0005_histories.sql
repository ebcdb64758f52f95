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
alter table histories alter history set storage external;
create index histories_by_start on histories (workspace, agent, started_at, id);
create index histories_by_workflow on histories (workspace, agent, workflow_id, started_at, id);
create index histories_by_close on histories (closed_at);
