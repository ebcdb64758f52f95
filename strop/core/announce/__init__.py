"""What is said before a version goes live, and after a revert.

`report` tells what changes and on what evidence. `notices` fits it to each channel.
"""
