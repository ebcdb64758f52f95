"""Is there enough evidence for a cycle?

`triggers` reads each kind of evidence. `signs` finds the trouble that nobody complains of.
"""
