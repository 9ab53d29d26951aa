"""Two nodes' snapshot stores, over loopback."""

import socket
import time
from dataclasses import replace
from random import Random

import pytest

from phalanx.runtime.protocol import SnapshotShardId
from phalanx.runtime.rendezvous.wire import Channel, Port
from phalanx.runtime.snapshots import BufferLabel, SnapshotCopy, SnapshotOffer, SnapshotStore, buffer_to_overwrite

SECRET, SIZE = b"s" * 32, 10_000


@pytest.fixture
def nodes():
    """The second is the first one's partner."""
    first, second, port = SnapshotStore(1), SnapshotStore(1), Port(("127.0.0.1", 0), SECRET)
    first.serve(port, SECRET)
    second.serve(port, SECRET)
    first.partner = port.address
    yield first, second
    first.fence(99)
    port.socket.shutdown(socket.SHUT_RDWR)  # Wakes it, which spares half a second.
    port.shutdown()
    port.server_close()


def eventually(holds):
    deadline = time.monotonic() + 20
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def part(step):
    return SnapshotShardId(1, step, 2, 0)


def take(snapshot_store, step):
    """As a rank does, keeping the step before."""
    buffer = buffer_to_overwrite(snapshot_store.own[0], (1, step - 1))
    buffer.unseal()
    buffer.body(SIZE)[:] = Random(step).randbytes(SIZE)
    buffer.seal(BufferLabel(part(step), SIZE - 1, 1, buffer.checksum(SIZE)))
    return buffer


def take_and_copy(snapshot_store, step):
    buffer = take(snapshot_store, step)
    snapshot_store.replicate(part(step), (1, step - 1))
    eventually(lambda: buffer.copied)


def read(address, step, start=0, stop=SIZE):
    with Channel.to(address, SECRET) as channel:
        channel.send("read")
        channel.send(part(step))
        if channel.receive(SnapshotOffer).label is None:
            return None
        channel.send([start, stop])
        channel.receive_bulk(memoryview(data := bytearray(stop - start)))
        return data


def begin_copy(address, label, keep):
    channel = Channel.to(address, SECRET)
    channel.send("copy")
    channel.send(SnapshotCopy(label, keep))
    return channel


def steps(snapshot_store):
    return sorted(held.step for held in snapshot_store.shard_ids())


def test_the_partner_keeps_the_last_two_and_serves_any_range(nodes):
    first, second = nodes
    for step in range(1, 6):
        take_and_copy(first, step)
    assert steps(first) == steps(second) == [4, 5]
    assert read(first.partner, 4) == Random(4).randbytes(SIZE)
    assert read(first.partner, 5, 100, 300) == Random(5).randbytes(SIZE)[100:300]
    assert read(first.partner, 3) is None


def test_a_copy_that_breaks_off_leaves_the_whole_one_and_can_be_sent_again(nodes):
    first, second = nodes
    take_and_copy(first, 1)
    take_and_copy(first, 2)
    with begin_copy(first.partner, take(first, 3).label(), (1, 2)) as channel:
        channel.send(SIZE)
        channel.socket.sendall(bytes(SIZE // 2))
        eventually(lambda: steps(second) == [2])
    assert read(first.partner, 2) == Random(2).randbytes(SIZE)
    take_and_copy(first, 3)
    assert steps(second) == [2, 3]


def test_nothing_from_a_halted_generation_changes_a_buffer(nodes):
    first, second = nodes
    take_and_copy(first, 1)
    take_and_copy(first, 2)
    label = take(first, 3).label()
    with begin_copy(first.partner, label, (1, 2)) as under_way, Channel.to(first.partner, SECRET) as late:
        eventually(lambda: steps(second) == [2])
        second.fence(1)
        late.send("copy")
        late.send(SnapshotCopy(label, None))
        for channel in (under_way, late):
            with pytest.raises(ConnectionError):
                channel.receive(bool)
    assert steps(second) == [2]


def test_a_damaged_part_is_not_offered(nodes):
    first, second = nodes
    buffer = take(first, 1)
    buffer.seal(replace(buffer.label(), checksum=0))
    first.replicate(part(1), None)
    eventually(lambda: buffer.copied)
    assert steps(second) == [1]
    assert read(first.partner, 1) is None
