"""A loopback HTTP server that records its requests and injects faults, and a proxy built on it."""

import http.client
import http.server
import json
import re
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

FRAMING = {"connection", "content-length", "transfer-encoding", "keep-alive", "expect"}


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes = field(repr=False)
    status: int | None = None

    @property
    def path(self) -> str:
        return self.target.partition("?")[0]

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    @property
    def form(self) -> dict[str, str]:
        return dict(parse_qsl(self.body.decode()))

    @property
    def bearer(self) -> str:
        return self.headers.get("authorization", "").removeprefix("Bearer ")

    def json(self):
        return json.loads(self.body)

    def matches(self, pattern: str) -> bool:
        return re.search(pattern, f"{self.method} {self.target}") is not None


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, value, status: int = 200) -> "Reply":
        return cls(status, json.dumps(value).encode(), {"content-type": "application/json"})

    def json(self):
        return json.loads(self.body)


# Gets the request and a function that serves it normally. Returning None drops the connection.
Action = Callable[[Request, Callable[[], Reply]], Reply | None]


@dataclass
class Fault:
    pattern: str
    action: Action
    times: float
    hits: int = 0


class Server:
    """Subclasses implement `serve`. Header names are lower case."""

    def __init__(self, tls: ssl.SSLContext | None = None):
        self.requests: list[Request] = []
        self._faults: list[Fault] = []
        self._lock = threading.Lock()
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def serve(self, request: Request) -> Reply:
        raise NotImplementedError

    def inject(self, pattern: str, action: Action, times: float = float("inf")) -> Fault:
        """Gives `action` the next `times` requests whose "METHOD target" has `pattern`. Earlier faults go first."""
        fault = Fault(pattern, action, times)
        with self._lock:
            self._faults.append(fault)
        return fault

    def heal(self) -> None:
        with self._lock:
            self._faults.clear()

    def seen(self, pattern: str) -> list[Request]:
        return [request for request in list(self.requests) if request.matches(pattern)]

    def dispatch(self, request: Request) -> Reply | None:
        with self._lock:
            self.requests.append(request)
            fault = next((f for f in self._faults if f.hits < f.times and request.matches(f.pattern)), None)
            if fault:
                fault.hits += 1
        reply = fault.action(request, lambda: self.serve(request)) if fault else self.serve(request)
        request.status = reply.status if reply else None
        return reply

    def close(self) -> None:
        self._http.shutdown()
        self._http.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Proxy(Server):
    """Passes requests on unchanged. It keeps `Host`, so signatures stay valid."""

    def __init__(self, upstream: str):
        self.upstream = upstream
        super().__init__()

    def serve(self, request: Request) -> Reply:
        return send(self.upstream, request.method, request.target, request.headers, request.body)


class DeadEnd(Server):
    """Refuses everything. As a process's HTTP proxy and metadata service, it keeps that process on loopback."""

    def serve(self, request: Request) -> Reply:
        return Reply(403, b"the tests allow loopback only")


def send(base: str, method: str, target: str, headers: dict[str, str] | None = None, body: bytes = b"") -> Reply:
    connection = http.client.HTTPConnection(urlsplit(base).netloc, timeout=120)
    try:
        kept = {name: value for name, value in (headers or {}).items() if name not in FRAMING}
        connection.request(method, target, body or None, kept)
        reply = connection.getresponse()
        return Reply(reply.status, reply.read(), {name.lower(): value for name, value in reply.getheaders()})
    finally:
        connection.close()


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 128
    owner: Server


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        try:
            super().handle()
        except ConnectionError:
            # Clients time out and are killed on purpose.
            self.close_connection = True

    def _answer(self):
        length = int(self.headers.get("content-length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(length))
        reply = self.server.owner.dispatch(request) if len(request.body) == length else None
        if reply is None:
            self.close_connection = True
            return
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            if name not in FRAMING:
                self.send_header(name, value)
        head = self.command == "HEAD"
        self.send_header("content-length", str(reply.headers.get("content-length", 0) if head else len(reply.body)))
        self.end_headers()
        if not head:
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = _answer

    def log_message(self, *_):
        pass
