-- A token belongs to a workspace, and perhaps to one agent of it.
alter table tokens drop constraint tokens_pkey, add primary key (workspace, id);
alter table tokens alter agent drop not null;
alter table tokens rename label to name;

-- An entry whose `agent` is '' is about the workspace as a whole.
create index log_of_workspace on log (workspace, seq);
