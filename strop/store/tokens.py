"""Tokens that open less than the owner's does. Only their hashes are kept."""

import hashlib
import secrets
from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from strop.core.messages import Ref
from strop.store.database import Db, key

PREFIX = "strop_"  # so that a scanner for secrets can know one

Role = Literal["propose"]

_SHOWN = "id, workspace, agent, role, label, created_by, created_at, revoked_at"


class Token(BaseModel):
    id: str
    workspace: str
    agent: str
    role: Role
    label: str
    created_by: str
    created_at: datetime
    revoked_at: datetime | None


def hashed(secret: str) -> str:
    """A secret is 256 random bits, so a slow or salted hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


async def issue(db: Db, ref: Ref, role: Role, label: str, by: str) -> tuple[Token, str]:
    """Return the record and the secret, which cannot be had again."""
    secret = PREFIX + secrets.token_urlsafe(32)
    row = await db.fetchrow(
        f"""
        insert into tokens (workspace, agent, id, hash, role, label, created_by)
        values ($1, $2, $3, $4, $5, $6, $7) returning {_SHOWN}
        """,
        *key(ref),
        secrets.token_hex(6),
        hashed(secret),
        role,
        label,
        by,
    )
    assert row
    return Token(**row), secret


async def find(db: Db, secrets_hash: str) -> Token | None:
    row = await db.fetchrow(f"select {_SHOWN} from tokens where hash = $1 and revoked_at is null", secrets_hash)
    return Token(**row) if row else None


async def of_agent(db: Db, ref: Ref) -> list[Token]:
    rows = await db.fetch(
        f"select {_SHOWN} from tokens where workspace = $1 and agent = $2 order by created_at", *key(ref)
    )
    return [Token(**row) for row in rows]


async def revoke(db: Db, ref: Ref, token_id: str) -> Token | None:
    row = await db.fetchrow(
        f"""
        update tokens set revoked_at = coalesce(revoked_at, clock_timestamp())
        where workspace = $1 and agent = $2 and id = $3 returning {_SHOWN}
        """,
        *key(ref),
        token_id,
    )
    return Token(**row) if row else None
