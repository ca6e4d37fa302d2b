"""A server that falls behind leaves the backlog with its writers, instead of reading it into memory."""

import threading
import time

import rollbook
from rollbook._log.disk import Disk
from rollbook.v1 import service_pb2, service_pb2_grpc
from rollbook_service.server import Settings, serving_in_thread
from support import raw_client as raw

BATCHES, ROWS = 16, 8_000  # about 200 KB a batch


class StallingDisk(Disk):
    def __init__(self):
        self.stalls, self.stalled, self.resumed = False, threading.Event(), threading.Event()

    def sync(self, fd):
        if self.stalls:
            self.stalled.set()
            self.resumed.wait(60)
        super().sync(fd)


def test_a_stalled_server_reads_little_ahead_and_then_stores_everything(store):
    disk, welcomed, sent = StallingDisk(), threading.Event(), []
    batches = [service_pb2.Batch(number=n + 1, steps=[raw.steps([1.0] * ROWS, episode=n)]) for n in range(BATCHES)]
    batches[0].streams.append(raw.stream())

    def requests():
        yield service_pb2.RecordRequest(hello=service_pb2.Hello(writer=raw.writer()))
        welcomed.wait(60)
        for batch in batches:
            yield service_pb2.RecordRequest(batch=batch)
            sent.append(batch.number)  # gRPC asks for the next once the server has made room for this one

    with serving_in_thread(Settings(store, port=0, http_port=0, disk=disk)) as server, raw.channel_to(server.url) as to:
        responses = service_pb2_grpc.RollbookServiceStub(to).Record(requests())
        next(responses)
        disk.stalls = True
        welcomed.set()
        assert disk.stalled.wait(60)
        time.sleep(0.3)
        taken = len(sent)
        disk.resumed.set()
        assert [response.ack.number for response in responses] == [batch.number for batch in batches]
    assert taken <= 2
    assert rollbook.open(store).run("r1").steps(columns=["t"]).num_rows == BATCHES * ROWS
