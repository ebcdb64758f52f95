"""The errors that reach a user. Each message names the cause and, where there is one, the fix."""


class StropError(Exception):
    """Strop could not do what was asked. The command exits with 1."""

    TYPE = "StropError"  # as Temporal's histories name it


class InputError(StropError):
    """What was asked for is wrong. The command exits with 2."""

    TYPE = "InputError"


class NotFoundError(InputError):
    """There is no such agent, version or cycle."""

    TYPE = "NotFoundError"


class RefusedError(InputError):
    """The request makes no sense in the agent's present phase."""

    TYPE = "RefusedError"


class TooLargeError(InputError):
    """The input is past a stated limit."""

    TYPE = "TooLargeError"


class ModelError(StropError):
    """No retry can help: a rejected key, a spend cap, an unknown model, an address that is not allowed."""

    TYPE = "ModelError"


class UnusableReplyError(ModelError):
    """The model answered, but was cut off, refused, or broke the schema even after one repair."""

    TYPE = "UnusableReplyError"


class BadRequestError(ModelError):
    """The server will never take this request. Through the gateway, that is the agent's own doing."""

    TYPE = "BadRequestError"


class OverBudgetError(ModelError):
    """The call would pass a budget in tokens. The message names which."""

    TYPE = "OverBudgetError"


class OutageError(ModelError):
    """Passing faults have gone on for longer than Strop waits. The message says how long that is."""

    TYPE = "OutageError"


class RetryLaterError(Exception):
    """A passing fault, after which the call or the run is tried again."""

    def __init__(self, message: str, after: float | None = None, *, rate_limit: bool = False) -> None:
        super().__init__(message)
        self.after, self.rate_limit = after, rate_limit


class RepairError(Exception):
    """Raised by a caller's check of a reply. The message goes to the model, which may try once more."""


def needs_extra(name: str, extra: str, cause: ModuleNotFoundError) -> ModuleNotFoundError:
    """What to raise when the client-only package lacks a library."""
    fix = f'Install the client with its extra: pip install "strop-client[{extra}] @ git+URL#subdirectory=sdk"'
    return ModuleNotFoundError(f"{name} needs the package {cause.name}. {fix}", name=cause.name)
