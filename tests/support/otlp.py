"""A loopback OTLP receiver for HTTP and gRPC, built on OpenTelemetry's message and service definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


class OtlpReceiver(ExitStack, service.TraceServiceServicer):
    def __init__(self, protocol="http/protobuf"):
        super().__init__()
        self.requests, self.headers, self.status = [], {}, 200
        port = self._serve_grpc() if protocol == "grpc" else self._serve_http()
        self.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}
        self.env |= {"OTEL_EXPORTER_OTLP_PROTOCOL": protocol} if protocol == "grpc" else {}

    @property
    def spans(self):
        """The received spans, sorted by start time."""
        spans = [
            SimpleNamespace(
                raw=span,
                name=span.name,
                resource=_decode_attributes(group.resource.attributes),
                attributes=_decode_attributes(span.attributes),
                events=[event.name for event in span.events],
            )
            for request in self.requests
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]
        return sorted(spans, key=lambda span: span.raw.start_time_unix_nano)

    def find_spans(self, prefix):
        return [span for span in self.spans if span.name.startswith(prefix)]

    def format_span_tree(self, parent=b"", depth=0):
        """Return the names of the descendants of span `parent`, indented by depth."""
        return [
            line
            for span in self.spans
            if span.raw.parent_span_id == parent
            for line in ("  " * depth + span.name, *self.format_span_tree(span.raw.span_id, depth + 1))
        ]

    def Export(self, request, context):
        self.requests.append(request)
        self.headers = dict(context.invocation_metadata())
        return messages.ExportTraceServiceResponse()

    def _serve_grpc(self):
        server = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self.callback(server.stop, None)
        return port

    def _serve_http(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
                receiver.requests.append(messages.ExportTraceServiceRequest.FromString(body))
                receiver.headers = {name.lower(): value for name, value in self.headers.items()}
                self.send_response(receiver.status)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *arguments):
                pass

        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port


def _decode_attributes(attributes):
    return {item.key: getattr(item.value, item.value.WhichOneof("value")) for item in attributes}
