"""This package holds `phalanx.shard`, in `api.py`, and the hooks with which its sharded model behaves like one under
DDP.
"""
