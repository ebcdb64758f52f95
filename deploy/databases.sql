-- Run by psql when PostgreSQL's volume is new. Strop and Temporal each get a user that can open only its own data.
\getenv strop_password POSTGRES_STROP_PASSWORD
\getenv temporal_password POSTGRES_TEMPORAL_PASSWORD

create role strop_service login password :'strop_password';
-- As in the embedded server. No upgrade of the image's C library can then change the order of an index.
create database strop owner strop_service template template0 encoding 'UTF8' locale 'C';

create role temporal login password :'temporal_password';
create database temporal owner temporal;
create database temporal_visibility owner temporal;

revoke connect on database strop, temporal, temporal_visibility from public;
