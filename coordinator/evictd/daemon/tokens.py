"""The tokens that let workers and operators in."""

import hmac
from typing import Any

import grpc

from evictd.config import Config
from evictd.job.refusals import Code, Refusal
from evictd_core.errors import InputError
from evictd_proto.channel import read_tokens


def token_of(context: grpc.aio.ServicerContext[Any, Any]) -> bytes:
    given = next((value for key, value in context.invocation_metadata() or () if key == "authorization"), "")
    return given.encode() if isinstance(given, str) else given


class Tokens:
    """Once the daemon asks anything of its clients, calls that change the job need an operator's token."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.files = config.token_file, config.operator_token_file
        self._worker: set[bytes] = set()
        self._operator: set[bytes] = set()
        self.reload()

    def reload(self) -> dict[str, object]:
        """Returns what has changed, for the log. Raises InputError, and changes nothing, if a file is bad."""
        worker, operator = (
            {f"Bearer {token}".encode() for token in read_tokens(file)} if file else set()
            for file in self.files
        )
        if worker & operator:
            raise InputError(
                "token_file and operator_token_file hold the same token; give operators their own"
            )
        changes: dict[str, object] = {
            key: {"valid": len(new), "added": len(new - old), "removed": len(old - new)}
            for key, old, new in (("workers", self._worker, worker), ("operators", self._operator, operator))
            if old != new
        }
        self._worker, self._operator = worker, operator
        return changes

    def check(self, given: bytes, *, changes: bool) -> None:
        if not (self._worker or (changes and (self._operator or self._config.tls_client_ca))):
            return
        if _is_among(given, self._operator):
            return
        if self._worker and not _is_among(given, self._worker):
            raise Refusal(Code.UNAUTHENTICATED, "the token is wrong" if given else "a token is needed")
        if changes:
            lack = "" if self._operator else ", and the daemon has no operator_token_file"
            raise Refusal(Code.PERMISSION_DENIED, f"this call needs the operator's token{lack}")


def _is_among(given: bytes, tokens: set[bytes]) -> bool:
    return any(hmac.compare_digest(given, token) for token in tokens)
