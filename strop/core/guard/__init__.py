"""What no patch may do.

`guards` holds every patch to the rules for all files, to those of its `kinds`, and to the one on `quotes` from users.
"""
