"""Intercepts DTensor's collectives, which C++ would otherwise hand straight to gloo, past the process groups of
nccl.py.
"""

import torch
import torch.distributed as dist


def _group(name):
    return dist.distributed_c10d._resolve_process_group(name) if isinstance(name, str) else name


def all_reduce(tensor, operation, group):
    result = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, getattr(dist.ReduceOp, operation.upper()), _group(group))
    return result


def all_gather_into_tensor(tensor, ranks, group):
    result = tensor.new_empty(ranks * len(tensor), *tensor.shape[1:])
    dist.all_gather(list(result.tensor_split(ranks)), tensor.contiguous(), _group(group))
    return result


def reduce_scatter_tensor(tensor, operation, ranks, group):
    return all_reduce(tensor, operation, group).tensor_split(ranks)[_group(group).rank()].clone()


def install():
    for collective in (all_reduce, all_gather_into_tensor, reduce_scatter_tensor):
        torch.library.impl(f"_c10d_functional::{collective.__name__}", "cuda", collective)
