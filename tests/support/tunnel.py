"""An HTTP proxy that leads every request to one port on loopback, whatever host it names."""

import contextlib
import select
import socket
import socketserver
import threading


class Tunnel(socketserver.ThreadingTCPServer):
    """`heads` has the head of the first request on each connection."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.upstream = port
        self.heads = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            first = self.request.recv(65536)
            self.server.heads.append(first.partition(b"\r\n\r\n")[0].decode())
            if first.startswith(b"CONNECT"):
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(first)
            other = {self.request: upstream, upstream: self.request}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
                other[ready].sendall(data)
