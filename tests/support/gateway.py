"""A gRPC gateway in front of a server, which may answer with a status of its own."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from support.raw_client import channel_to


class Gateway(grpc.GenericRpcHandler):
    """While `status` is set, it ends each call with that. Otherwise it passes calls on to `behind`."""

    def __init__(self, behind=None, status=None):
        self.behind, self.status = behind, status
        self.refused = 0

    def service(self, details):
        def answer(requests, context):
            if self.status is None:
                with channel_to(self.behind) as channel:
                    metadata = [pair for pair in details.invocation_metadata if pair[0].startswith("rollbook")]
                    for response in channel.stream_stream(details.method)(requests, metadata=metadata):
                        if self.status is not None:
                            break
                        yield response
                    else:
                        return
            self.refused += 1
            context.abort(self.status, "the run was deleted")  # even the words prove nothing

        return grpc.stream_stream_rpc_method_handler(answer)


@contextlib.contextmanager
def gateway(behind=None, status=None):
    """It has `url`."""
    handler = Gateway(behind, status)
    server = grpc.server(ThreadPoolExecutor(8), [handler])
    handler.url = f"grpc://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield handler
    finally:
        server.stop(0).wait()
