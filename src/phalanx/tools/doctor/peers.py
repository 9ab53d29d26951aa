"""Compares this node's scan with those that `phalanx doctor --json` printed on other nodes."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from phalanx.errors import InputError
from phalanx.health.scans import MIN_PEERS, Scan, slow, wrong

HERE = "this node"


class _Saved(BaseModel):
    """The part of a peer's JSON that is needed here."""

    version: Literal[1]
    node: str
    scan: Scan


def read_peers(files: list[Path], own_name: str) -> dict[str, Scan]:
    """Returns the scans by node, so that each has one vote. This node's own earlier result has none."""
    peers = {}
    for file in files:
        try:
            saved = _Saved.model_validate_json(file.read_bytes())
        except (OSError, ValidationError) as error:
            why = f"cannot be read: {error.strerror}" if isinstance(error, OSError) else "holds no result of a scan"
            raise InputError(
                f"--peers: {file} {why}. Write it on a peer with `phalanx doctor --json > FILE`."
            ) from None
        peers[saved.node] = saved.scan
    return {name: scan for name, scan in peers.items() if name != own_name}


def compare_with_peers(own: Scan, peers: dict[str, Scan]) -> tuple[list[str], list[str]]:
    """Returns this node's faults, and notes."""
    alike = {f"Node {name}": scan for name, scan in peers.items() if scan.make == own.make}
    everyone = alike | {HERE: own}
    outliers = slow(everyone) | wrong(everyone)
    fault = outliers.pop(HERE, None)
    agreeing = sum(scan.digest == own.digest for scan in alike.values())
    notes = [f"{len(alike)} of {len(peers)} peers have this hardware and software, and {agreeing} gave the same bits."]
    if len(everyone) < MIN_PEERS:
        notes.append(f"It takes {MIN_PEERS - 1} such peers to judge a node.")
    notes += [f"{name} is suspect: {why}." for name, why in outliers.items()]
    faults = [f"against its peers: {fault}"] if fault and not own.faults else []
    return faults, notes
