"""A TCP proxy on loopback that makes a server seem far away."""

import contextlib
import queue
import socket
import socketserver
import threading
import time

_ONE_WAY_SECONDS = 0.025


class Distance(socketserver.ThreadingTCPServer):
    """It cuts each connection once it has carried `cut_after` bytes in one direction."""

    daemon_threads = True

    def __init__(self, url, cut_after=float("inf")):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"grpc://127.0.0.1:{self.server_address[1]}"
        self.upstream = int(url.rpartition(":")[2])
        self.cut_after = cut_after
        self.cuts = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            threading.Thread(target=self._carry, args=(upstream, self.request), daemon=True).start()
            self._carry(self.request, upstream)

    def _carry(self, source, target):
        waiting, carried = queue.SimpleQueue(), 0

        def deliver():
            with contextlib.suppress(OSError):
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for due, data in iter(waiting.get, None):
                    time.sleep(max(0, due - time.monotonic()))
                    target.sendall(data)
                target.shutdown(socket.SHUT_RDWR)

        (delivering := threading.Thread(target=deliver, daemon=True)).start()
        with contextlib.suppress(OSError):
            while carried < self.server.cut_after and (data := source.recv(1 << 20)):
                carried += len(data)
                waiting.put((time.monotonic() + _ONE_WAY_SECONDS, data))
        self.server.cuts += carried >= self.server.cut_after
        waiting.put(None)
        delivering.join()
