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
