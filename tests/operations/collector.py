"""Receivers of OTLP over HTTP and over gRPC, which decode it with OpenTelemetry's own messages."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import grpc
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from testbed import web

SIGNALS = {"traces": ExportTraceServiceRequest, "metrics": ExportMetricsServiceRequest}
SERVICES = {
    "traces": "opentelemetry.proto.collector.trace.v1.TraceService",
    "metrics": "opentelemetry.proto.collector.metrics.v1.MetricsService",
}


def attributes(pairs: Iterable) -> dict:
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in pairs}


class Collector:
    url: str

    def __init__(self):
        self.exports = {signal: [] for signal in SIGNALS}
        self.headers = {}

    def take(self, signal: str, body: bytes, headers: dict[str, str]) -> bytes:
        self.headers[signal] = headers
        self.exports[signal].append(SIGNALS[signal].FromString(body))
        return b""

    def resources(self, signal: str) -> list:
        name = "resource_spans" if signal == "traces" else "resource_metrics"
        return [resource for export in list(self.exports[signal]) for resource in getattr(export, name)]

    def spans(self) -> list:
        return [span for resource in self.resources("traces") for scope in resource.scope_spans for span in scope.spans]

    def metrics(self) -> dict:
        """The newest export of each."""
        scopes = (scope for resource in self.resources("metrics") for scope in resource.scope_metrics)
        return {metric.name: metric for scope in scopes for metric in scope.metrics}


class HttpCollector(Collector, web.Server):
    def __init__(self):
        Collector.__init__(self)
        web.Server.__init__(self)

    def serve(self, request: web.Request) -> web.Reply:
        signal, kind = request.path.removeprefix("/v1/"), "application/x-protobuf"
        if (request.method, request.headers.get("content-type")) != ("POST", kind) or signal not in SIGNALS:
            return web.Reply(400)
        return web.Reply(200, self.take(signal, request.body, request.headers), {"content-type": kind})


class GrpcCollector(Collector):
    def __init__(self):
        super().__init__()
        self._server = grpc.server(ThreadPoolExecutor(2), [self._handler(signal) for signal in SIGNALS])
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def _handler(self, signal: str):
        export = grpc.unary_unary_rpc_method_handler(
            lambda body, context: self.take(signal, body, dict(context.invocation_metadata()))
        )
        return grpc.method_handlers_generic_handler(SERVICES[signal], {"Export": export})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
