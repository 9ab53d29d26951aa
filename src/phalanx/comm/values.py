"""Small values between ranks, as JSON. PyTorch's own object collectives would unpickle what a socket gave them."""

import json
from typing import Any

import torch
import torch.distributed as dist


def gather_json(value: Any, device: torch.device) -> list[Any]:
    """Every rank's value, by rank, on every rank."""
    text = json.dumps(value).encode()
    longest = torch.tensor(len(text), device=device)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    own = torch.frombuffer(bytearray(text.ljust(int(longest))), dtype=torch.uint8).to(device)
    everyone = own.new_empty(dist.get_world_size(), len(own))
    dist.all_gather(list(everyone), own)
    return [json.loads(row.tobytes()) for row in everyone.cpu().numpy()]


def broadcast_json(value: Any, device: torch.device) -> Any:
    """Rank 0's value, on every rank."""
    text = json.dumps(value).encode()
    length = torch.tensor(len(text), device=device)
    dist.broadcast(length, 0)
    data = torch.frombuffer(bytearray(text.ljust(int(length))[: int(length)]), dtype=torch.uint8).to(device)
    dist.broadcast(data, 0)
    return json.loads(data.cpu().numpy().tobytes())
