"""How the coordinator says no. The daemon turns each code into the gRPC status of the same name."""

from enum import Enum, auto


class Code(Enum):
    OK = auto()
    INVALID_ARGUMENT = auto()
    DEADLINE_EXCEEDED = auto()
    NOT_FOUND = auto()
    ALREADY_EXISTS = auto()
    PERMISSION_DENIED = auto()
    RESOURCE_EXHAUSTED = auto()
    FAILED_PRECONDITION = auto()
    ABORTED = auto()
    UNIMPLEMENTED = auto()
    INTERNAL = auto()
    UNAVAILABLE = auto()
    UNAUTHENTICATED = auto()


class Refusal(Exception):
    """Ends one stream or call, with a status that says why."""

    def __init__(self, code: Code, reason: str) -> None:
        super().__init__(reason)
        self.code = code


def malformed(reason: str) -> Refusal:
    return Refusal(Code.INVALID_ARGUMENT, reason)


def conflict(reason: str) -> Refusal:
    return Refusal(Code.FAILED_PRECONDITION, reason)
