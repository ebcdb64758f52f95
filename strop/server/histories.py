"""Routes that hand out an agent's histories."""

from fastapi import APIRouter

router = APIRouter(prefix="/v1")
