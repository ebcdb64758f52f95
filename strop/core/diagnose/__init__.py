"""Why does the live version fail?

`diagnosis` groups the failures by rule. A model is shown a `dossier`, and answers with `findings`. `introspection`
studies runs that drew no complaint.
"""
