"""Implements TCP connections between nodes, and the address and port at which this node listens for them.

Every message is JSON, signed with a key made from the run's secret and two nonces.
"""

import hmac
import ipaddress
import json
import os
import resource
import secrets
import socket
import socketserver
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from typing import Any, Self, TypeVar

import psutil
import xxhash
from pydantic import TypeAdapter

from phalanx.errors import InputError
from phalanx.runtime.protocol import Address
from phalanx.runtime.rendezvous.pacing import BurstSize, DutyCycle

T = TypeVar("T")

GREETING = b"phalanx2"
"""The greeting carries the protocol's version."""
NONCE_BYTES = 16
SIGNATURE_BYTES = 32
HANDSHAKE_SECONDS = 5.0
SILENCE_SECONDS = 30.0
BULK_BYTES = 1 << 22
MAX_UNPROVEN = 256
"""Past this many callers in their handshake the oldest is dropped, so that strangers cannot use up the descriptors."""

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Channel:
    """One authenticated connection, on which whatever goes wrong is an OSError.

    Nothing but a fixed number of bytes is read from a peer that has yet to prove that it knows the secret.
    """

    def __init__(self, connection: socket.socket, secret: bytes, calling: bool) -> None:
        self.socket = connection
        self._burst_size = BurstSize()
        connection.settimeout(HANDSHAKE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = GREETING + secrets.token_bytes(NONCE_BYTES)
        connection.sendall(ours)
        theirs = self._read(len(ours))
        if not theirs.startswith(GREETING):
            raise ConnectionRefusedError("the peer does not speak this protocol")
        self._key = hmac.digest(secret, ours + theirs if calling else theirs + ours, "sha256")
        self._calling = calling
        self._sent = self._received = 0
        connection.sendall(self._sign(b""))
        if not hmac.compare_digest(self._read(SIGNATURE_BYTES), self._expected_signature(b"")):
            raise ConnectionRefusedError("the peer does not know the run's secret")
        connection.settimeout(SILENCE_SECONDS)

    @classmethod
    def to(cls, address: Address, secret: bytes, seconds: float = HANDSHAKE_SECONDS) -> Self:
        connection = socket.create_connection(address, seconds)
        try:
            return cls(connection, secret, calling=True)
        except OSError:
            connection.close()
            raise

    def send(self, message: Any) -> None:
        # Through `json`, because pydantic's own refuses the stray bytes that a file's name may hold.
        body = json.dumps(_adapter(type(message)).dump_python(message)).encode()
        length = len(body).to_bytes(4, "big")
        self.socket.sendall(length + self._sign(length) + body + self._sign(body))

    def receive(self, kind: type[T]) -> T:
        length = int.from_bytes(self._read_signed(4), "big")
        try:
            return _adapter(kind).validate_python(json.loads(self._read_signed(length)))
        except (ValueError, RecursionError) as error:
            raise ConnectionError(f"the peer sent no {kind.__name__}") from error

    def send_bulk(self, data: memoryview, duty_cycle: DutyCycle | None = None) -> None:
        """Sends in acknowledged bursts. Gigabytes are too slow to sign, so a signed checksum follows them."""
        digest = xxhash.xxh3_128()
        while data:
            burst, data = data[: self._burst_size.bytes], data[self._burst_size.bytes :]
            with duty_cycle.burst() if duty_cycle else nullcontext():
                began = time.monotonic()
                self.send(len(burst))
                self.socket.sendall(burst)
                digest.update(burst)
                arrival_seconds = self.receive(float)
                self._burst_size.learn(len(burst), time.monotonic() - began, arrival_seconds)
        self.send(digest.hexdigest())

    def receive_bulk(self, into: memoryview) -> None:
        digest = xxhash.xxh3_128()
        while into:
            count = self.receive(int)
            if not 0 < count <= len(into):
                raise ConnectionError(f"the peer announced {count} bytes, where {len(into)} were left to come")
            burst, into, began = into[:count], into[count:], time.monotonic()
            self._fill(burst)
            self.send(time.monotonic() - began)
            digest.update(burst)
        if self.receive(str) != digest.hexdigest():
            raise ConnectionError("the data was changed on its way")

    def hang_up(self) -> None:
        """Ends the connection from another thread. The one that uses it wakes with an error, and closes it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _sign(self, data: bytes) -> bytes:
        self._sent += 1
        return self._signature(data, self._calling, self._sent)

    def _expected_signature(self, data: bytes) -> bytes:
        self._received += 1
        return self._signature(data, not self._calling, self._received)

    def _signature(self, data: bytes, by_caller: bool, count: int) -> bytes:
        """Returns a message's HMAC. The sender and the count are signed too, so that nothing can be replayed or sent
        back.
        """
        return hmac.digest(self._key, bytes([by_caller]) + count.to_bytes(8, "big") + data, "sha256")

    def _read_signed(self, count: int) -> bytes:
        data = self._read(count + SIGNATURE_BYTES)
        if not hmac.compare_digest(data[count:], self._expected_signature(data[:count])):
            raise ConnectionError("a message has a wrong signature")
        return data[:count]

    def _read(self, count: int) -> bytes:
        """Reads `count` bytes in blocks, so that memory grows with what has arrived, and not with
        what was announced.
        """
        blocks = []
        for start in range(0, count, BULK_BYTES):
            block = bytearray(min(BULK_BYTES, count - start))
            self._fill(memoryview(block))
            blocks.append(block)
        return b"".join(blocks)

    def _fill(self, into: memoryview) -> None:
        while into:
            count = self.socket.recv_into(into)
            if not count:
                raise ConnectionResetError("the connection was closed by peer")
            into = into[count:]


class Port(socketserver.ThreadingTCPServer):
    """A node's one port. A caller that proves itself names a service, and is handed to it in a thread of its own."""

    daemon_threads = allow_reuse_address = True
    block_on_close = False
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: Address, secret: bytes) -> None:
        self.address_family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        super().__init__(address, socketserver.BaseRequestHandler)
        self.address: Address = (address[0], self.socket.getsockname()[1])
        self.services: dict[str, Callable[[Channel], None]] = {}
        self._secret = secret
        self._unproven: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        with suppress(OSError, ValueError):  # A coordinator holds a connection for each node.
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        threading.Thread(target=self.serve_forever, name="port", daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError):
            channel = self._prove(request)
            if service := self.services.get(channel.receive(str)):
                service(channel)

    def _prove(self, request: socket.socket) -> Channel:
        with self._lock:
            self._unproven[request] = None
            if len(self._unproven) > MAX_UNPROVEN:
                oldest = next(iter(self._unproven))
                del self._unproven[oldest]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        try:
            return Channel(request, self._secret, calling=False)
        finally:
            with self._lock:
                self._unproven.pop(request, None)


def own_address(hosts: Sequence[str], wait_seconds: float) -> str:
    """Returns the address from which this node reaches the first of `hosts` that is not itself by a loopback name.

    Many systems give a node's own name a loopback address, so that counts only if no host has another. A name may not
    resolve until its pod has started.
    """
    deadline = time.monotonic() + wait_seconds
    while True:
        local, problem = None, None
        for host in hosts:
            try:
                address = _route_to(host)
            except (OSError, UnicodeError) as error:
                problem = f"{host} cannot be reached ({error})"
                continue
            if not is_loopback(address):
                return address
            local = address
        if local:
            return local
        if time.monotonic() > deadline:
            raise InputError(f"cluster.rendezvous: {problem}. Name a host on the network that the nodes share.")
        time.sleep(1)


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def open_port(address: str, preferred: int, secret: bytes) -> Port:
    """Listens on the preferred port, or else on any free one.

    Nodes find each other's ports through the run's folder, so any will do where several share a machine.
    """
    with suppress(OSError):
        return Port((address, preferred), secret)
    return Port((address, 0), secret)


def gloo_environment(address: str) -> dict[str, str]:
    """Points gloo at the interface with this address. Left alone, it would use whatever the host's name resolves to."""
    interfaces = psutil.net_if_addrs()
    found = [name for name, addresses in interfaces.items() if any(each.address == address for each in addresses)]
    chosen = os.environ.get("GLOO_SOCKET_IFNAME") or next(iter(found), None)
    return {"GLOO_SOCKET_IFNAME": chosen} if chosen else {}


def _route_to(host: str) -> str:
    choices = socket.getaddrinfo(host.strip("[]"), 9, type=socket.SOCK_DGRAM)
    family, kind, _, _, target = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Sends nothing.
        return probe.getsockname()[0]
