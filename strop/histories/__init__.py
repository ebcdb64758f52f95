"""Temporal's histories: finding, reading, telling and replaying them."""
