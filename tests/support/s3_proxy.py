"""Stands between a client and MinIO, to list its requests, and to delay or fail some."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_FAILURE = (500, "InternalError", "We encountered an internal error")
SLOW_DOWN = (503, "SlowDown", "Please reduce your request rate.")
_NO_TRAILERS = (501, "NotImplemented", "The header x-amz-trailer is not implemented")


class S3Proxy(ThreadingHTTPServer):
    """`requests` has each as `GET /bucket/key?query`. `before` sees it first, and fails it by returning true.

    It may return `SLOW_DOWN` to fail it so.
    """

    request_queue_size = 128

    def __init__(self, minio):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.upstream = minio.port
        self.requests = []
        self.takes_trailers = True
        self.before = lambda request: False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        body = self._body()
        self.server.requests.append(request := f"{self.command} {unquote(self.path)}")
        failure = self.server.before(request)
        if "x-amz-trailer" in self.headers and not self.server.takes_trailers:
            failure = _NO_TRAILERS
        if failure:
            status, code, message = failure if isinstance(failure, tuple) else _FAILURE
            data = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()
            self._answer(status, {"Content-Length": len(data)}, data)
            return
        connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        try:
            connection.request(self.command, self.path, body, dict(self.headers))
            response = connection.getresponse()
            data = response.read()
        finally:
            connection.close()
        headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        self._answer(response.status, {"Content-Length": len(data)} | headers, data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *_):
        pass

    def _body(self):
        """As it came, in chunks or not."""
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(line := self.rfile.readline(), 16):
            pieces += [line, self.rfile.read(size + 2)]
        return b"".join([*pieces, line, self.rfile.readline()])

    def _answer(self, status, headers, data):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)
