"""Starts the service, and drains it."""

import asyncio
import contextlib
import resource
import threading
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from prometheus_client import CollectorRegistry

import rollbook
from rollbook._base import limits
from rollbook._base.errors import RollbookError
from rollbook._log.disk import Disk
from rollbook._store.store import Store
from rollbook_service.access.tokens import Tokens
from rollbook_service.dashboard import Dashboard
from rollbook_service.ingest.journals import DEFAULT_FLUSH_SECONDS, GUEST, SERVER, Journals
from rollbook_service.maintenance.deletion import is_deleted
from rollbook_service.memory import DEFAULT_BYTES, Memory
from rollbook_service.ownership.membership import Membership, refuse_if_replicas
from rollbook_service.replicas import presence
from rollbook_service.replicas.cluster import Cluster
from rollbook_service.replicas.reading import open_book
from rollbook_service.server.gate import SERVICE_NAME, Gate
from rollbook_service.server.listening import advertised_in_brackets, bare_host, bracketed, is_loopback, listening
from rollbook_service.server.monitoring import Monitor
from rollbook_service.server.opening import open_store
from rollbook_service.server.portions import LOOKAHEAD_BYTES, Portions
from rollbook_service.server.recording import Recording
from rollbook_service.server.rpc import Methods
from rollbook_service.server.tls import peers_of, tls_credentials
from rollbook_service.server.web import HttpServer

_GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.max_send_message_length", limits.MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server on the port would take half the writers
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    ("grpc.keepalive_time_ms", 60_000),
    # Left to itself, gRPC reads some 4 MiB ahead for each writer, and so a backlog would move from their spools into
    # this process. The batch that is being read is never held back by this, and distant writers have `Portions`.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", LOOKAHEAD_BYTES),
    ("grpc.http2.max_frame_size", limits.MIB),
]


@dataclass(frozen=True)
class Settings:
    store: Path | str  # a folder, or the URL of a bucket
    journal: Path | None = None  # by default inside a folder, and for a bucket in the user's state folder
    host: str = "127.0.0.1"
    port: int = 7655  # 0 for any free one, as for `http_port`
    http_port: int = 7656
    flush_seconds: float = DEFAULT_FLUSH_SECONDS
    token: str | None = field(default=None, repr=False)
    admin_token: str | None = field(default=None, repr=False)
    metrics_token: str | None = field(default=None, repr=False)
    memory: int = DEFAULT_BYTES
    tls_cert: Path | None = None
    tls_key: Path | None = None
    no_auth: bool = False
    advertise: str | None = None  # makes a server on a folder a replica; one on a bucket always is
    peer_ca: Path | None = None
    peer_name: str | None = None
    drain_seconds: float = 0.0
    exclusive: bool = True  # false to share the journal's folder with a server that may already run there
    disk: Disk = field(default_factory=Disk)


@dataclass
class Server:
    """A service that is listening."""

    url: str
    http_url: str
    stop: asyncio.Event = field(default_factory=asyncio.Event)  # set if it cannot go on
    drained: bool = False  # after it has stopped: whether everything had become Parquet
    problem: str | None = None  # then too: what someone has to see to


@contextlib.asynccontextmanager
async def serving(settings: Settings) -> AsyncIterator[Server]:
    """Serve until the block ends, then drain.

    Raises:
        RollbookError: It cannot start, and says why.
    """
    advertise = settings.advertise and advertised_in_brackets(settings.advertise, settings.port)
    settings = replace(settings, host=bare_host(settings.host), advertise=advertise)
    if not (settings.token or settings.admin_token or settings.no_auth or is_loopback(settings.host)):
        raise RollbookError(f"anyone who reaches {settings.host} could read and write runs; pass --token, or --no-auth")
    tokens, memory = _tokens(settings), Memory(settings.memory)
    tls = tls_credentials(settings.tls_cert, settings.tls_key)
    peers = peers_of(settings.token or settings.admin_token, settings.tls_cert, settings.peer_ca, settings.peer_name)
    if settings.advertise is not None:
        presence.advertised(settings.advertise, settings.host, Settings.port)
        if isinstance(settings.store, Path) and settings.journal is None:
            raise RollbookError("each replica needs a journal of its own, outside the store; pass --journal")
    _allow_many_files()
    host = bracketed(settings.host)
    gate = Gate(tokens)
    rpc = grpc.aio.server(options=_GRPC_OPTIONS, interceptors=[gate, Portions(memory.staged)])
    async with contextlib.AsyncExitStack() as stack:
        # gRPC would say only that it failed to bind, and after a page of its own logging.
        with listening(settings.host, settings.port, "--port"):
            http_sockets = stack.enter_context(listening(settings.host, settings.http_port, "--http-port"))
        locks = stack.enter_context(contextlib.ExitStack())
        store = await asyncio.to_thread(
            open_store, settings.store, settings.journal, settings.disk, settings.exclusive, locks
        )
        await asyncio.to_thread((following := contextlib.ExitStack()).enter_context, tokens.following(store))
        stack.push_async_callback(asyncio.to_thread, following.close)
        target, secure = f"{host}:{settings.port}", "s" if tls else ""
        try:
            port = rpc.add_secure_port(target, tls) if tls else rpc.add_insecure_port(target)
        except RuntimeError:
            raise RollbookError(f"cannot listen on {target}; choose another --port") from None
        server = Server(f"grpc{secure}://{host}:{port}", f"http{secure}://{host}:{http_sockets[0].getsockname()[1]}")
        membership = await asyncio.to_thread(_join, settings, store, port)
        registry, ready = CollectorRegistry(), asyncio.Event()
        monitor = Monitor(registry, is_deleted=partial(is_deleted, store, wait=False))
        role = SERVER if settings.exclusive else GUEST
        journals = Journals(
            store,
            store.journal,
            role=role,
            flush_seconds=settings.flush_seconds,
            workers=2,
            observer=monitor,
            membership=membership,
            memory=memory.flushing,
        )
        gate.journal = journals.id
        monitor.watch_journal(store.journal, lambda: journals.size_bytes)
        monitor.watch_backlog(lambda: journals.waiting_bytes)
        cluster = Cluster(store, membership, peers, journals) if membership else None
        methods = Methods(store, cluster, tokens, memory.reading)
        recording = Recording(journals, monitor, cluster, tokens, memory)
        monitor.watch_memory(memory)
        monitor.watch_store(lambda: methods.source(warnings=[]))
        checks = await _add_services(rpc, methods.handler(recording))
        root = store.url if store.files.is_remote else Path(store.url)
        dashboard = Dashboard(
            partial(open_book, root, store.journal, peers, journals.id) if membership else partial(rollbook.open, root)
        )
        http = HttpServer(
            registry, ready.is_set, tokens, is_loopback(settings.host), settings.tls_cert, settings.tls_key, dashboard
        )
        http_task = asyncio.create_task(http.serve(http_sockets))
        stopped, watcher = threading.Event(), None
        try:
            await rpc.start()
            if membership is not None:
                give_up = partial(asyncio.get_running_loop().call_soon_threadsafe, server.stop.set)
                watcher = presence.watch(membership, stopped, give_up)
                if tls and (settings.advertise or settings.peer_ca or settings.peer_name):
                    await presence.check_tls(peers, membership, settings.host, port)
            ready.set()
            yield server
        finally:
            ready.clear()
            stopped.set()
            deadline = time.monotonic() + settings.drain_seconds
            await checks.enter_graceful_shutdown()
            # A Record call never ends by itself, and a writer resends whatever was not acknowledged.
            await rpc.stop(grace=0.2)
            await recording.close()
            await asyncio.to_thread(methods.close)
            await asyncio.to_thread(_drain, server, journals, membership, watcher, deadline)
            http.should_exit = True
            await http_task
            await asyncio.to_thread(monitor.close)


@contextlib.contextmanager
def serving_in_thread(settings: Settings) -> Iterator[Server]:
    """As `serving`, for a caller that has no event loop."""
    started: Future[Server] = Future()
    stop: Future[None] = Future()

    async def serve() -> None:
        try:
            async with serving(settings) as server:
                started.set_result(server)
                await asyncio.wrap_future(stop)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    thread = threading.Thread(target=lambda: asyncio.run(serve()), name="rollbook-server", daemon=True)
    thread.start()
    try:
        yield started.result()
    finally:
        stop.set_result(None)
        thread.join()


def _tokens(settings: Settings) -> Tokens:
    """Without --token, a server wants one where it listens beyond loopback, or once its admin has made named ones."""
    is_open = None if settings.admin_token else True
    if settings.no_auth or not is_loopback(settings.host):
        is_open = settings.no_auth
    if settings.metrics_token and settings.metrics_token in (settings.token, settings.admin_token):
        raise RollbookError("--metrics-token is the same as another token, and so could do more; choose another")
    return Tokens(settings.token, settings.admin_token, settings.metrics_token, is_open=is_open)


def _join(settings: Settings, store: Store, port: int) -> Membership | None:
    """None for a server that is no replica."""
    if not store.files.is_remote and settings.advertise is None:
        refuse_if_replicas(store.journal)
        return None
    return Membership(store, presence.advertised(settings.advertise, settings.host, port))


def _drain(
    server: Server, journals: Journals, membership: Membership | None, watcher: threading.Thread | None, deadline: float
) -> None:
    if not (membership and membership.is_abandoned):
        journals.drain(deadline - time.monotonic())
    server.drained = journals.close()
    if not server.drained:
        server.problem = "some batches could not become Parquet; they are safe in the journal for the next start"
    elif membership is not None:
        if watcher is not None:
            watcher.join()
        if not presence.leave(membership, deadline):
            server.problem = "the journal could not be released, so its writers wait for it; start this server again"
    if membership is not None and membership.is_abandoned:
        server.problem = f"the journal {membership.journal} was abandoned; start the server again, to get a new one"


async def _add_services(rpc: grpc.aio.Server, handler: grpc.GenericRpcHandler) -> health.aio.HealthServicer:
    rpc.add_generic_rpc_handlers([handler])
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, rpc)
    await checks.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], rpc)
    return checks


def _allow_many_files() -> None:
    """A writer costs a socket, a lock and a segment, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else hard  # macOS refuses more than this under no hard limit
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
