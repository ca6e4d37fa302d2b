"""The least that a `grpc.aio` server must do for a writer: append each batch to a file, sync it, and acknowledge it."""

import asyncio
import os
import sys
from pathlib import Path

import grpc

from rollbook.v1 import service_pb2


def append(fd, payload):
    os.write(fd, payload)
    os.fsync(fd)


async def record(requests, context):
    writer = service_pb2.RecordRequest.FromString(await context.read()).hello.writer
    with Path(sys.argv[1], writer.id).open("ab") as file:
        await context.write(service_pb2.RecordResponse(welcome={"next": 1}))
        number = 0
        while (payload := await context.read()) is not grpc.aio.EOF:
            await asyncio.to_thread(append, file.fileno(), payload)
            number += 1
            await context.write(service_pb2.RecordResponse(ack={"number": number}))


async def serve():
    handler = grpc.stream_stream_rpc_method_handler(record, None, service_pb2.RecordResponse.SerializeToString)
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("rollbook.v1.RollbookService", {"Record": handler})]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"grpc://127.0.0.1:{port}", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    asyncio.run(serve())
