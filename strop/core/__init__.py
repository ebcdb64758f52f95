"""Every decision that Strop makes, with no I/O and no clock. The packages follow the loop:

    feedback    runs and feedback come in, and become cases
    trigger     is there enough evidence for a cycle?
    diagnose    why does the live version fail?
    propose     candidates are made, and one is chosen
    guard       what no patch may do
    trial       is the proposal better than the live version?
    announce    the report, and what channels are told
    roll_out    which version serves a run, and does the new one do harm?

`lifecycle` takes an agent round the loop, and itself approves, publishes, promotes and reverts. It speaks in
`messages`. Beside the loop:

    agent       the manifest, and a folder as a value
    explain     the records, laid out for a person
    safety      secrets, personal details, allowances and budgets

`values`, `text`, `durations` and `validation` are helpers for all of them.
"""
