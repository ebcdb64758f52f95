"""Links and cookies that stand in for a token in a browser."""

import secrets
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

from strop.store.database import Db
from strop.store.tokens import hashed

Kind = Literal["link", "cookie"]

LIFE: dict[Kind, timedelta] = {"link": timedelta(days=1), "cookie": timedelta(days=14)}


@dataclass(frozen=True)
class Claim:
    """Who a request says that it is from."""

    token: str  # its hash
    workspace: str | None
    name: str


async def add(db: Db, kind: Kind, claim: Claim) -> str:
    """Return the secret, which cannot be had again."""
    secret = secrets.token_urlsafe(24)
    await db.execute("delete from sign_ins where expires_at < now()")
    await db.execute(
        "insert into sign_ins values ($1, $2, $3, $4, $5, now() + $6)",
        claim.workspace,
        hashed(secret),
        kind,
        claim.token,
        claim.name,
        LIFE[kind],
    )
    return secret


async def find(db: Db, cookie: str) -> Claim | None:
    row = await db.fetchrow(
        "select token, workspace, name from sign_ins where hash = $1 and kind = 'cookie' and expires_at > now()",
        hashed(cookie),
    )
    return Claim(**row) if row else None


async def take(db: Db, kind: Kind, secret: str) -> Claim | None:
    """Use it up."""
    row = await db.fetchrow(
        "delete from sign_ins where hash = $1 and kind = $2 and expires_at > now() returning token, workspace, name",
        hashed(secret),
        kind,
    )
    return Claim(**row) if row else None
