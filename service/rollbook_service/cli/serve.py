"""`rollbook serve`."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rollbook import RollbookError
from rollbook._base.arguments import parse_size
from rollbook._transport.address import DEFAULT_FOLDER, bucket_url
from rollbook_service.cli.heap import give_back_beyond, share_one_heap
from rollbook_service.cli.output import print_line
from rollbook_service.memory import LEAST_BYTES
from rollbook_service.server import Settings, serving

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(path_type=Path, readable=False)  # the server says what is wrong with one


def _folder(context: click.Context, option: click.Parameter, text: str | None) -> Path | None:
    if text is not None and "://" in text:
        raise click.BadParameter(f"{text} is a URL; pass a folder")
    return None if text is None else Path(text).expanduser()


def _store(context: click.Context, option: click.Parameter, text: str) -> Path | str:
    if not text.lower().startswith("s3://"):
        if "://" in text:
            raise click.BadParameter(f"{text} is a URL of another kind; pass a folder, or s3://bucket/prefix")
        return Path(text).expanduser()
    try:
        return bucket_url(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _token(context: click.Context, option: click.Parameter, text: str | None) -> str | None:
    """As clients read it: a token from a file often ends in a newline."""
    token = (text or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise click.BadParameter("no client could send it; use printable ASCII")
    return token or None


def _seconds(context: click.Context, option: click.Parameter, seconds: float) -> float:
    if not seconds >= 0.1:  # NaN too
        raise click.BadParameter("it must be at least 0.1")
    return seconds


def _drain_seconds(context: click.Context, option: click.Parameter, seconds: float) -> float:
    if not 0 <= seconds <= 86_400:  # NaN too
        raise click.BadParameter("it must be from 0 to 86400")
    return seconds


def _size(context: click.Context, option: click.Parameter, text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if size < LEAST_BYTES:
        raise click.BadParameter(f"{text} is too little; it must be at least {LEAST_BYTES // 2**20}MiB")
    return size


def _option(flag: str, **arguments: Any) -> Callable[[Callable[..., None]], Callable[..., None]]:
    variable = "ROLLBOOK_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, **arguments)


@click.command()
@_option(
    "--store", metavar="DIR|s3://...", callback=_store, default=DEFAULT_FOLDER, help="The folder or bucket for Parquet."
)
@_option(
    "--journal",
    metavar="DIR",
    callback=_folder,
    help="The folder for the journal; by default inside the store, and for a bucket in the user's state folder.",
)
@_option(
    "--host", default=Settings.host, help="The address to listen on; 0.0.0.0 and :: both mean all, in IPv4 and IPv6."
)
@_option("--port", type=_PORT, default=Settings.port, help="For gRPC; 0 takes a free one.")
@_option("--http-port", type=_PORT, default=Settings.http_port, help="For the dashboard, /metrics and the probes.")
@_option(
    "--flush-seconds",
    type=float,
    callback=_seconds,
    default=Settings.flush_seconds,
    help="The longest that a batch waits to become Parquet.",
)
@_option("--token", callback=_token, help="A token that everybody may share, to record and to read.")
@_option("--admin-token", callback=_token, help="A token that may do everything, such as make named tokens.")
@_option("--metrics-token", callback=_token, help="A token that may only scrape /metrics.")
@_option(
    "--memory",
    metavar="SIZE",
    callback=_size,
    default="1GiB",
    help="The budget for batches in flight, flushes and reads. Beyond it, they wait their turn.",
)
@_option("--tls-cert", type=_FILE, metavar="FILE", help="A PEM certificate chain: serve both ports over TLS.")
@_option("--tls-key", type=_FILE, metavar="FILE", help="Its private key, as PEM with no password.")
@_option("--no-auth", is_flag=True, help="Listen beyond loopback without a token.")
@_option("--advertise", metavar="HOST[:PORT]", help="Where other replicas reach this one; by default where it listens.")
@_option("--peer-ca", type=_FILE, metavar="FILE", help="The PEM authorities to trust in replicas, if not --tls-cert.")
@_option("--peer-name", metavar="NAME", help="The name in replicas' certificates, if not the host that they advertise.")
@_option(
    "--drain-seconds",
    type=float,
    callback=_drain_seconds,
    default=Settings.drain_seconds,
    help="How long a drain keeps trying flushes that fail.",
)
def command(**options: Any) -> None:
    """Take runs over gRPC and write them to a store. SIGTERM or Ctrl-C drains it."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    share_one_heap()
    give_back_beyond(options["memory"] * 6 // 10)
    asyncio.run(_serve(Settings(**options)))


async def _serve(settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(settings) as server:
        # The collector would otherwise visit all that the imports made, and a group's batches, again and again.
        gc.freeze()
        gc.set_threshold(20_000)
        print_line(
            f"Recording to {settings.store} at {server.url}, "
            f"with metrics at {server.http_url}/metrics and the dashboard at {server.http_url}/"
        )
        await asyncio.wait(
            [asyncio.create_task(event.wait()) for event in (stop, server.stop)], return_when=asyncio.FIRST_COMPLETED
        )
    if server.problem is not None:
        raise RollbookError(server.problem)
