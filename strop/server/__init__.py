"""The HTTP API.

`serving` runs the `app`. A request passes the `gate`, which asks `roles` and `rates`, and its body the `limits`. Then
one of the `routes`, or a page of the `dashboard`, answers it with its `context`. The `conductor` speaks to Temporal.
In the background, `changes` listens to PostgreSQL and the `watcher` to files.
"""
