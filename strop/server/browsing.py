"""Routes that search an agent's runs, feedback and cases."""

from fastapi import APIRouter

router = APIRouter(prefix="/v1/agents/{agent}")
