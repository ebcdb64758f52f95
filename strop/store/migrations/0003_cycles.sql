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

create index log_by_cycle on log (workspace, agent, cycle, seq) where cycle is not null;
