"""Whatever a caller sends to a port that this test opens on loopback, the port drops it and goes on serving."""

import socket
from contextlib import suppress
from random import Random

import pytest
import xxhash

from phalanx.runtime.protocol import CoordinatorHistory, Failure, Heartbeat, SnapshotShardId
from phalanx.runtime.rendezvous import wire
from phalanx.runtime.rendezvous.wire import BULK_BYTES, GREETING, Channel, Port

SECRET = b"s" * 32


@pytest.fixture
def port():
    def echo(channel):
        while True:
            port.heard.append(channel.receive(str))
            channel.send(port.heard[-1])

    port = Port(("127.0.0.1", 0), SECRET)
    port.heard, port.errors, port.services["echo"] = [], [], echo
    port.handle_error = lambda *request: port.errors.append(request)
    yield port
    with call(port) as channel:
        channel.send("still serving")
        assert channel.receive(str) == "still serving"
    assert port.errors == []
    port.socket.shutdown(socket.SHUT_RDWR)  # Wakes it, which spares half a second.
    port.shutdown()
    port.server_close()


def call(port, service="echo"):
    channel = Channel.to(port.address, SECRET)
    channel.send(service)
    return channel


def await_drop(connection):
    """Raises TimeoutError if the port keeps the connection."""
    connection.settimeout(10)
    with suppress(ConnectionError):
        while connection.recv(4096):
            pass


class CapturedBytes(bytearray):
    sendall = bytearray.extend


def framed(channel, send):
    """The bytes that `send` would have put on the wire."""
    real, channel.socket = channel.socket, (trace := CapturedBytes())
    send()
    channel.socket = real
    return trace


def test_a_status_and_bulk_data_arrive_as_they_were_sent(port):
    status = Heartbeat(
        name="nœud",
        incarnation="1",
        sent=1 / 3,
        address=("::1", 2),
        failures=[Failure(0, "a\n\0b", "error")],
        snapshot_shards=[SnapshotShardId(1, 2, 3, 0)],
        events=[("step", {"step": 3, "loss": 0.1 + 0.2})],
        history=CoordinatorHistory({"a": [1.5]}, 3, [("link", None)]),
    )
    data, copy = Random(0).randbytes(BULK_BYTES + 5), bytearray(BULK_BYTES + 5)

    def compare(channel):
        received = channel.receive(Heartbeat)
        channel.receive_bulk(memoryview(copy))
        channel.send(received == status)

    port.services["compare"] = compare
    with call(port, "compare") as channel:
        channel.send(status)
        channel.send_bulk(memoryview(data))
        assert channel.receive(bool)
    assert copy == data


def test_a_wrong_secret_is_refused(port):
    with pytest.raises(ConnectionRefusedError, match="secret"):
        Channel.to(port.address, b"another")


def test_a_strangers_bytes_are_dropped(port):
    random = Random(0)
    noise = [random.randbytes(size) for size in (60, 100, 100_000)]
    for data in [*noise, *(GREETING + each for each in noise), b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"]:
        with socket.create_connection(port.address) as stranger:
            with suppress(ConnectionError):
                stranger.sendall(data)
            await_drop(stranger)
    assert port.heard == []


def test_the_ports_own_words_sent_back_prove_nothing(port):
    with socket.create_connection(port.address) as stranger:
        for size in (len(GREETING) + wire.NONCE_BYTES, wire.SIGNATURE_BYTES):
            stranger.sendall(stranger.recv(size, socket.MSG_WAITALL))
        await_drop(stranger)


def test_silent_callers_hold_up_nobody_and_are_dropped(port, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wire, "HANDSHAKE_SECONDS", 0.3)
        silent = [socket.create_connection(port.address) for _ in range(20)]
        for each in silent:
            each.recv(1)
    with call(port) as channel:
        channel.send("meanwhile")
        assert channel.receive(str) == "meanwhile"
    for each in silent:
        with each:
            await_drop(each)


@pytest.mark.parametrize("position", [0, 3, 4, 37, -1], ids=["huge length", "length", "its seal", "body", "seal"])
def test_a_changed_frame_ends_the_connection(port, position):
    with call(port) as channel:
        frame = framed(channel, lambda: channel.send("hello"))
        frame[position] ^= 0xFF
        channel.socket.sendall(frame)
        await_drop(channel.socket)
    assert port.heard == []


def test_a_frame_counts_once_and_only_on_its_own_connection(port):
    with call(port) as channel, call(port) as other:
        frame = framed(channel, lambda: channel.send("once"))
        other.socket.sendall(frame)
        channel.socket.sendall(frame * 2)
        await_drop(other.socket)
        await_drop(channel.socket)
    assert port.heard == ["once"]


@pytest.mark.parametrize("flipped", [True, False])
def test_only_unchanged_bulk_data_is_taken(port, flipped):
    def take(channel):
        channel.receive_bulk(memoryview(bytearray(100)))
        port.heard.append("bulk")

    port.services["take"] = take
    with call(port, "take") as channel:
        channel.send(100)
        channel.socket.sendall(bytes(50) + bytes([flipped]) + bytes(49))
        channel.send(xxhash.xxh3_128_hexdigest(bytes(100)))
        await_drop(channel.socket)
    assert port.heard == ([] if flipped else ["bulk"])


@pytest.mark.parametrize("count", [0, -1, 101])
def test_a_burst_that_does_not_fit_is_refused(port, count):
    port.services["take"] = lambda channel: channel.receive_bulk(memoryview(bytearray(100)))
    with call(port, "take") as channel:
        channel.send(count)
        with pytest.raises(ConnectionResetError):
            channel.receive(float)


def test_an_unknown_service_or_the_wrong_kind_of_message_is_dropped(port):
    with call(port, "unknown") as lost, call(port) as confused:
        confused.send([1, 2])
        await_drop(lost.socket)
        await_drop(confused.socket)
    assert port.heard == []
