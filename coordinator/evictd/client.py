"""Calling a running daemon as an operator."""

from contextlib import suppress
from typing import Any, Self

import grpc
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from evictd_core.errors import InputError
from evictd_proto.channel import Credentials
from evictd_proto.diagnosis import NO_ANSWER, diagnose
from evictd_proto.v1 import operator_pb2 as operator
from evictd_proto.v1.operator_pb2_grpc import OperatorServiceStub

TIMEOUT = 5.0
_NOT_LET_IN = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


class Client:
    """Every failure is an InputError of one line."""

    def __init__(self, address: str, credentials: Credentials | None = None) -> None:
        self.address = address
        self._credentials = credentials or Credentials()
        if not address.isprintable():
            raise InputError(f"{address!r} is not an address; it has a character that cannot be printed")
        self._metadata, self._channel = self._credentials.metadata(), self._credentials.open_channel(address)

    def status(self, limit: int = 0) -> operator.GetStatusResponse:
        status: operator.GetStatusResponse = self.call(operator.GetStatusRequest(limit=limit))
        return status

    def history(self, *, limit: int = 0, table: str = "", decision_id: int = 0) -> list[operator.Decision]:
        return list(self.call(operator.GetHistoryRequest(limit=limit, table=table, id=decision_id)).decisions)

    def call(self, request: Message) -> Any:
        """Make the call that takes this kind of request."""
        try:
            try:
                return self._call(request)
            except grpc.RpcError as error:
                if error.code() not in _NOT_LET_IN:
                    raise
            self._reconnect()  # a call that was not let in did nothing, so it is safe to repeat
            return self._call(request)
        except grpc.RpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                self._reconnect()
            raise InputError(self._explain(error.code(), error.details() or "")) from None

    def _call(self, request: Message) -> Any:
        method = getattr(OperatorServiceStub(self._channel), request.DESCRIPTOR.name.removesuffix("Request"))
        return method(request, timeout=TIMEOUT, metadata=self._metadata)

    def _reconnect(self) -> None:
        """The files may have been rotated. If they cannot be read again, what they held before serves."""
        with suppress(InputError):
            self._metadata = self._credentials.metadata()
        with suppress(InputError):
            old, self._channel = self._channel, self._credentials.open_channel(self.address)
            old.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._channel.close()

    def _explain(self, code: grpc.StatusCode, details: str) -> str:
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return f"what answers at {self.address} is no evictd, or too old for this command"
        if code in _NOT_LET_IN:
            return f"{self.address}: {details}; see --{'token-file' if 'token' in details else 'client-cert'}"
        if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            return details
        cause = NO_ANSWER
        if code is grpc.StatusCode.UNAVAILABLE:
            cause = diagnose(self.address, self._credentials, details, flags=True).cause
        return f"cannot reach evictd at {self.address}: {cause}"


def as_document(message: Message) -> dict[str, Any]:
    """Plain data for JSON. Unlike protobuf's own mapping, it keeps zeros, and 64-bit numbers stay numbers."""
    return {field.name: _field(message, field) for field in message.DESCRIPTOR.fields}


def _field(message: Message, field: FieldDescriptor | Any) -> object:
    value = getattr(message, field.name)
    if field.has_presence and not message.HasField(field.name):
        return None
    if field.message_type and field.message_type.GetOptions().map_entry:
        return {key: _plain(value[key]) for key in sorted(value)}
    return _plain(value) if isinstance(value, Message | str | int | float) else list(map(_plain, value))


def _plain(value: object) -> object:
    return as_document(value) if isinstance(value, Message) else value
