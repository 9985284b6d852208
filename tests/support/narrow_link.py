"""A slow uplink that the connections to several servers share. Replies come back at full speed."""

import asyncio
import contextlib
import socket
import time
from functools import partial

from .native_clients import background_loop

CHUNK = 16_384


class NarrowLink(contextlib.ExitStack):
    def __init__(self, bytes_per_second):
        super().__init__()
        self.sent = 0  # bytes, towards the servers
        self._rate, self._free_at = bytes_per_second, 0.0

    def __enter__(self):
        super().__enter__()
        self._run = self.enter_context(background_loop())
        return self

    def to(self, address):
        """An address that leads to that one over this link."""
        listener = socket.create_server(("127.0.0.1", 0))
        # With its own buffers and packet size, loopback would take megabytes at once.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4 * CHUNK)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1448)
        server = self._run(asyncio.start_server(partial(self._relay, address), sock=listener, limit=CHUNK))
        self.callback(server.get_loop().call_soon_threadsafe, server.close)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    async def _relay(self, address, reader, writer):
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection(*address.split(":"))
            await asyncio.gather(
                self._copy(reader, far_writer, is_up=True), self._copy(far_reader, writer, is_up=False)
            )

    async def _copy(self, reader, writer, *, is_up):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(CHUNK):
                if is_up:
                    # The 10 ms of credit makes up for sleeps that end late.
                    self._free_at = max(self._free_at, time.monotonic() - 0.01) + len(data) / self._rate
                    await asyncio.sleep(self._free_at - time.monotonic())
                    self.sent += len(data)
                writer.write(data)
                await writer.drain()
