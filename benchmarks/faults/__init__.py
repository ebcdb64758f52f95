"""Strop under faults. docs/reasons/faults.md has the method."""
