"""Running the gateway: its port, its event loop and its shutdown."""

import asyncio
import ctypes
import errno
import gc
import logging
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, cast

import uvicorn
import uvloop

from serving.api.certificates import Certificates
from serving.api.connection_limits import KEEP_ALIVE_S, ClientProtocol
from serving.app import create_app
from serving.config import GatewayConfig
from serving.errors import log
from serving.gateway import Gateway
from sweetspot import InputError

_BACKLOG = 4096
_CROWDED_IDLE_S = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def claim_port(host: str, port: int) -> Iterator[socket.socket]:
    """Bind first, so that a port in use is reported before an engine has spent minutes starting."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError):
        raise InputError(f"Cannot listen on {host!r}: no such host. Give --host an address of this machine.") from None
    with socket.socket(family, kind, protocol) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        with _explained(host, port):
            listener.bind(address)
        yield listener


def run(config: GatewayConfig, listener: socket.socket, read: Callable[[], GatewayConfig], **front_end: Any) -> None:
    """Serve as the whole of this process. On SIGHUP, `read` gives the config anew. `front_end` is for `create_app`."""
    _allow_many_sockets()
    _give_back_large_blocks()
    gc.collect()
    gc.freeze()  # what has been imported lives for ever, and need not be scanned again
    gc.set_threshold(20_000)
    logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
    # Leaving an answer unfinished is how a client is told that the engine broke off.
    logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing" not in str(record.msg))

    async def serve() -> None:
        server, loop = Server(Gateway(config), **front_end), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, lambda: loop.create_task(server.gateway.reload(read)))
        await server.serve_on(listener)

    uvloop.run(serve())


class Server(uvicorn.Server):
    def __init__(self, gateway: Gateway, **front_end: Any) -> None:
        config = uvicorn.Config(
            create_app(gateway, **front_end),
            http=ClientProtocol,
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            **{f"ssl_{name}": value for name, value in gateway.config.tls or ()},
        )
        try:
            config.load()
        except OSError as error:
            raise InputError(f"The TLS certificate or its key cannot be loaded: {error}.") from None
        super().__init__(config)
        self.gateway, tls = gateway, gateway.config.tls
        self._certificates = Certificates(tls, config.ssl) if tls and config.ssl else None

    async def serve_on(self, listener: socket.socket) -> None:
        """Serve until SIGINT, SIGTERM or `should_exit`. Requests in flight get `shutdown_grace_s` to finish."""
        config, port = self.gateway.config, listener.getsockname()[1]
        async with self.gateway.running():
            with _explained(config.host, port):
                listener.listen(_BACKLOG)
            host = f"[{config.host}]" if ":" in config.host else config.host
            url = f"{'https' if config.tls else 'http'}://{host}:{port}"
            log.info("Serving %s at %s/v1", self.gateway.model_names, url)
            log.info("The dashboard is at %s/dashboard", url)
            await self.serve([listener])

    async def on_tick(self, counter: int) -> bool:
        if counter % 10 == 0:
            self._check_links()
            if self._certificates:
                self._certificates.renew()
        return await super().on_tick(counter)

    def _check_links(self) -> None:
        config, now_s = self.gateway.config, time.monotonic()
        links = cast("set[ClientProtocol]", self.server_state.connections)
        # Each request needs a second socket, for its engine.
        idle_s = _CROWDED_IDLE_S if len(links) > os.sysconf("SC_OPEN_MAX") // 2 else KEEP_ALIVE_S
        for link in list(links):
            link.check(now_s, config.head_timeout_s, config.send_timeout_s, idle_s)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.config.timeout_graceful_shutdown = int(self.gateway.drain()) + 10
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again on leaving, before the ledger is flushed.
        self.force_exit, self.should_exit = self.should_exit, True


@contextmanager
def _explained(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(f"Port {port} on {host} is already in use. Choose another with --port.") from None
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from None


def _allow_many_sockets() -> None:
    """A stream takes two, and the usual soft limit is 1,024."""
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**20) if hard > 0 else 10_240), hard))


def _give_back_large_blocks() -> None:
    """Have glibc return large blocks to the system.

    Once glibc has freed a large block, it takes the next from its heap, which then stays tens of MB larger.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**22)
