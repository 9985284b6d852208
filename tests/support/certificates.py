"""A certificate authority for one test run, and a TLS front for a fake replica."""

import asyncio
import contextlib
import datetime
import ipaddress
import ssl
import threading

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID


class Authority:
    def __init__(self, folder, name):
        self._folder, self._key = folder, ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        self.path = self._sign(name, self._name, self._key, [x509.BasicConstraints(True, None), usage])

    def issue(self, name):
        """Paths of a certificate and its key. They replace any of that name in the folder."""
        key = ec.generate_private_key(ec.SECP256R1())
        alternative = x509.IPAddress(ipaddress.ip_address(name)) if name[0].isdigit() else x509.DNSName(name)
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
        key_path = self._folder / f"{name}.key"
        key_path.write_bytes(
            key.private_bytes(
                serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            )
        )
        return self._sign(name, subject, key, [x509.SubjectAlternativeName([alternative])]), str(key_path)

    def _sign(self, name, subject, key, extensions):
        now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        builder = builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        builder = builder.add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False
        )
        for extension in extensions:
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        path = self._folder / f"{name}.pem"
        path.write_bytes(builder.sign(self._key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
        return str(path)


def tls_options(clients, trusted, identity=None):
    """The arguments of that kind of client, but for `ssl`. `identity` is what `Authority.issue` returns."""
    certificate, key = identity or (None, None)
    if not clients.is_http:
        return {"root_certificates": trusted, "certificate_chain": certificate, "private_key": key}
    if not clients.is_async:
        return {"ssl_options": {"ca_certs": trusted} | ({"certfile": certificate, "keyfile": key} if identity else {})}
    context = ssl.create_default_context(cafile=trusted)
    if identity:
        context.load_cert_chain(certificate, key)
    return {"ssl_context": context}


@contextlib.contextmanager
def tls_front(upstream, certificate, *, client_authority, alpn):
    """Yields a loopback port that demands a client certificate and relays to `upstream`."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_authority)
    context.load_cert_chain(*certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols([alpn])
    started, state = threading.Event(), {}

    async def pump(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def relay(reader, writer):
        with contextlib.suppress(asyncio.CancelledError):
            back_reader, back_writer = await asyncio.open_connection(*upstream.split(":"))
            await asyncio.gather(pump(reader, back_writer), pump(back_reader, writer))

    async def serve():
        server = await asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)
        state.update(port=server.sockets[0].getsockname()[1], loop=asyncio.get_running_loop(), stop=asyncio.Event())
        started.set()
        await state["stop"].wait()
        if hasattr(server, "abort_clients"):  # from Python 3.13, they must not outlive their server
            # One that has only just been accepted takes two turns of the loop to become a client.
            asyncio.get_running_loop().remove_reader(server.sockets[0].fileno())
            for _ in range(2):
                await asyncio.sleep(0)
            server.abort_clients()
            await asyncio.sleep(0)
        server.close()

    thread = threading.Thread(target=asyncio.run, args=(serve(),))
    thread.start()
    started.wait()
    try:
        yield state["port"]
    finally:
        state["loop"].call_soon_threadsafe(state["stop"].set)
        thread.join()
