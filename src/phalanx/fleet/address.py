"""Where this node listens."""

import ipaddress
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from phalanx.errors import InputError
from phalanx.fleet.wire import Port


def own_address(hosts: Sequence[str], wait_seconds: float) -> str:
    """The address from which this node reaches the first of `hosts` that is not itself by a loopback name.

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
    """Nodes find each other's ports through the run's folder, so any will do where several share a machine."""
    with suppress(OSError):
        return Port((address, preferred), secret)
    return Port((address, 0), secret)


def gloo_environment(address: str) -> dict[str, str]:
    """Left alone, gloo would use whatever the host's name resolves to."""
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
