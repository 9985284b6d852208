"""An HTTP/1.1 server whose handler has the socket, for replies that are slow, cut or endless."""

import contextlib
import http.server
import json
import select
import socket
import sys
import threading

from .waiting import PATIENCE


class Exchange(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.handle(self)

    do_POST = do_PUT = do_HEAD = do_DELETE = do_GET

    def pieces(self):
        """Of the request's body, as they arrive."""
        if "Content-Length" in self.headers or "Transfer-Encoding" not in self.headers:
            yield self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size + 2)[:-2]
        self.rfile.readline()

    def read(self):
        return b"".join(self.pieces())

    def head(self, status=200, headers=None):
        self.send_response_only(status)
        for name, value in (headers or {"Transfer-Encoding": "chunked"}).items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, status=200, body=b"", headers=()):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.head(status, {"Content-Length": len(body), **dict(headers)})
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def chunk(self, data):
        """An empty one ends the reply."""
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def cut(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)

    def is_closed_within(self, seconds=PATIENCE):
        """Whether the client hangs up in that time."""
        self.close_connection = is_closed = bool(select.select([self.connection], [], [], seconds)[0])
        return is_closed

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def raw_http(handle, count=1):
    """Yields the addresses of that many servers, joined by commas. `handle` is given each `Exchange`."""
    with contextlib.ExitStack() as stack:
        ports = []
        for _ in range(count):
            server = stack.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Exchange))
            server.handle, server.handle_error = handle, _unless_hung_up(server.handle_error)
            thread = threading.Thread(target=server.serve_forever, args=(0.01,))
            thread.start()
            stack.callback(thread.join)
            stack.callback(server.shutdown)
            ports.append(server.server_port)
        yield ",".join(f"127.0.0.1:{port}" for port in ports)


def _unless_hung_up(report):
    return lambda *args: isinstance(sys.exc_info()[1], OSError) or report(*args)
