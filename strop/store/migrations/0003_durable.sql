-- What a queued cycle is to do, so that a workflow which starts from the records can still run it.
alter table cycles add column plan json;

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
