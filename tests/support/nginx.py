"""Real nginx in front of one server, over HTTP and gRPC. The host dead.test and the path /dead lead to a 502."""

import contextlib
import socket
import subprocess

from .installing import program
from .waiting import wait_until

CONFIGURATION = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp; uwsgi_temp_path temp; scgi_temp_path temp;
    server {{
        listen {front.http_address};
        location ~ ^(/apart/[^/]+)?/(v2.*) {{ proxy_pass http://{back.http_address}/$2; }}
        location ~ ^/narrow/(.*/infer)$ {{ proxy_pass http://{back.http_address}/$1; }}
        location /dead/ {{ return 502; }}
        location / {{ return 404; }}
    }}
    server {{
        listen {front.http_address};
        server_name dead.test;
        return 502;
    }}
    server {{
        listen {front.address} http2;
        location / {{ grpc_pass {back.address}; }}
    }}
    server {{
        listen {front.address} http2;
        server_name dead.test;
        return 502;
    }}
}}
"""


class Front:
    """Two ports that nothing else can take."""

    def __init__(self, stack):
        self.sockets = [stack.enter_context(socket.socket()) for _ in range(2)]
        for each in self.sockets:
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind(("127.0.0.1", 0))
        self.address, self.http_address = (f"127.0.0.1:{each.getsockname()[1]}" for each in self.sockets)

    def address_for(self, protocol):
        return self.address if protocol.endswith("grpc") else self.http_address

    def listens(self):
        with contextlib.suppress(OSError), socket.create_connection(self.sockets[0].getsockname()):
            return True


@contextlib.contextmanager
def nginx_before(back, folder):
    nginx = program("nginx")
    with contextlib.ExitStack() as stack:
        front = Front(stack)
        (folder / "nginx.conf").write_text(CONFIGURATION.format(front=front, back=back))
        process = stack.enter_context(subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "error.log"]))
        stack.callback(process.kill)
        wait_until(lambda: process.poll() is not None or front.listens(), "nginx listens")
        assert process.poll() is None, (folder / "error.log").read_text()
        yield front
