"""Python's debugger, kept to Strop's workflows and their rules."""

import pdb


class WorkflowDebugger(pdb.Pdb):
    def __init__(self) -> None:
        super().__init__(skip=["*"])  # or `is_skipped_module` is never asked

    def is_skipped_module(self, module_name: str | None) -> bool:
        return not (module_name or "").startswith(("strop.workflows", "strop.core"))

    def do_quit(self, arg: str) -> bool | None:
        """Leave the debugger, and let the replay end. An exception here would count as the workflow's."""
        self.clear_all_breaks()
        return self.do_continue(arg)

    do_q = do_exit = do_EOF = do_quit
