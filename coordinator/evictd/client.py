"""Calling a running daemon as an operator."""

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


class Client:
    """Every failure is an InputError of one line."""

    def __init__(self, address: str, credentials: Credentials | None = None) -> None:
        self.address = address
        self._credentials = credentials or Credentials()
        self._metadata = self._credentials.metadata()
        self._channel = self._credentials.open_channel(address)
        self._stub = OperatorServiceStub(self._channel)

    def status(self, limit: int = 0) -> operator.GetStatusResponse:
        status: operator.GetStatusResponse = self.call(operator.GetStatusRequest(limit=limit))
        return status

    def history(self, *, limit: int = 0, table: str = "", decision_id: int = 0) -> list[operator.Decision]:
        return list(self.call(operator.GetHistoryRequest(limit=limit, table=table, id=decision_id)).decisions)

    def call(self, request: Message) -> Any:
        """Make the call that takes this kind of request."""
        method = getattr(self._stub, request.DESCRIPTOR.name.removesuffix("Request"))
        try:
            return method(request, timeout=TIMEOUT, metadata=self._metadata)
        except grpc.RpcError as error:
            raise InputError(self._explain(error.code(), error.details() or "")) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._channel.close()

    def _explain(self, code: grpc.StatusCode, details: str) -> str:
        if code is grpc.StatusCode.UNIMPLEMENTED:
            return f"what answers at {self.address} is no evictd, or too old for this command"
        if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED):
            return f"{self.address}: {details}; see --token-file"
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
