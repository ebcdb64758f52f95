"""Routes that explain a line of a file, and run a recorded input again."""

from fastapi import APIRouter

router = APIRouter(prefix="/v1/agents/{agent}")
