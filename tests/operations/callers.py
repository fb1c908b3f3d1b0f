"""Stock clients that carry credentials: pyarrow's Flight client, and grpcio for status codes and raw bytes."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import grpc
import pyarrow as pa
import pyarrow.flight as fl
from google.protobuf import descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from harness import Client, reason
from operations.pki import Identity

RUN_SERVICE = "lakerun.v1.RunService"
FLIGHT_SERVICE = "arrow.flight.protocol.FlightService"
OPTIONS = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
TIMEOUT_SECONDS = 120


class _Headers(fl.ClientMiddlewareFactory):
    class Sender(fl.ClientMiddleware):
        def __init__(self, headers: Mapping[str, str]):
            self.headers = headers

        def sending_headers(self):
            return self.headers

    def __init__(self, headers: Mapping[str, str]):
        self.headers = headers

    def start_call(self, _info):
        return self.Sender(self.headers)


class Caller(Client):
    """A connection of its own, which uses TLS if it has authorities to `trust`."""

    def __init__(
        self,
        address: str,
        token: str | None = None,
        trust: Path | None = None,
        identity: Identity | None = None,
        **headers: str,
    ):
        headers |= {"authorization": f"Bearer {token}"} if token else {}
        tls = {"tls_root_certs": trust.read_bytes()} if trust else {}
        if identity:
            tls |= {"cert_chain": identity.certificate.read_bytes(), "private_key": identity.key.read_bytes()}
        url = f"grpc+tls://{address}" if trust else f"grpc://{address}"
        self.flight = fl.connect(url, generic_options=OPTIONS, middleware=[_Headers(headers)], **tls)
        self.timeout = TIMEOUT_SECONDS


def outcome(call, *args, **options) -> str:
    """`OK`, the server's reason, or `NO_ANSWER` if the connection failed."""
    try:
        call(*args, **options)
    except grpc.RpcError as error:
        return reason(error.details()) or error.code().name
    except (pa.ArrowException, fl.FlightError) as error:
        if isinstance(error, fl.FlightUnavailableError) and not str(error).count(f"message: {reason(error)}: "):
            return "NO_ANSWER"
        return reason(error) or str(error)
    return "OK"


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def field(number: int, payload: bytes) -> bytes:
    """A protobuf field of bytes, text or a message."""
    return _varint(number << 3 | 2) + _varint(len(payload)) + payload


class Wire:
    """gRPC without TLS, on encoded messages."""

    def __init__(self, address: str, token: str | None = None, **headers: str):
        self._channel = grpc.insecure_channel(address, OPTIONS)
        self._metadata = [*headers.items(), *([("authorization", f"Bearer {token}")] if token else [])]
        self._service = None

    def send(self, method: str, messages: Iterable[bytes] = (b"",)) -> list[bytes]:
        """Any kind of call looks like this on the wire."""
        stub = self._channel.stream_stream(f"/{method}")
        return list(stub(iter(messages), metadata=self._metadata, timeout=TIMEOUT_SECONDS))

    def stream_stream(self, method: str, **options):
        """As a channel has it, so that the reflection client sends the credentials."""
        stub = self._channel.stream_stream(method, **options)
        return lambda requests: stub(requests, metadata=self._metadata, timeout=TIMEOUT_SECONDS)

    def call(self, name: str, /, **body) -> dict:
        """As `Client.call`, but on `RunService` itself, and with protobuf's own JSON for a result."""
        if self._service is None:
            pool = descriptor_pool.DescriptorPool(ProtoReflectionDescriptorDatabase(self))
            self._service = pool.FindServiceByName(RUN_SERVICE)
        method = self._service.methods_by_name[name]
        request, reply = map(message_factory.GetMessageClass, (method.input_type, method.output_type))
        (result,) = self.send(
            f"{RUN_SERVICE}/{name}", [json_format.Parse(json.dumps(body), request()).SerializeToString()]
        )
        return json_format.MessageToDict(
            reply.FromString(result), preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )

    def close(self) -> None:
        self._channel.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
