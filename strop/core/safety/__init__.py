"""What holds at every stage of the loop.

`sensitive` finds secrets and personal details, `privacy` masks them, and `keys` keeps them out of a version.
`namesakes`, `mentions` and `erasure` serve `strop forget`. `addresses` is what the operator allows, `strength` what
makes a token, `nesting` what is worth parsing, and `spending` what a budget admits.
"""
