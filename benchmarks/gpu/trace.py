"""Works out where a GPU's time goes, from a trace that `phalanx profile` wrote."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

ON_THE_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
# The first that is found in a kernel's name counts. Attention's kernels are built on CUTLASS, and often say so.
KINDS = {
    "attention": "flash|fmha|sdpa|attention|attn",
    "collectives": "nccl",
    "matmuls": "gemm|nvjet|cutlass|xmma|aten::mm",
    "compiled elementwise work": "triton_",
    "the optimizer and the norm": "multi_tensor_apply|adam",
    "copies": "memcpy|memset|copy",
}
LONGEST_KERNELS = 15


def summarise(trace: Path, categories: tuple[str, ...] = ON_THE_DEVICE) -> dict[str, Any]:
    """Returns shares of the time from the first kernel's start to the last one's end. Streams overlap, so they may pass
    1.
    """
    events = [event for event in json.loads(trace.read_bytes())["traceEvents"] if event.get("cat") in categories]
    if not events:
        raise LookupError("the trace holds no kernel, so the profiler could not reach the device")
    events.sort(key=lambda event: event["ts"])
    idle, busy_until = 0.0, events[0]["ts"]
    for event in events:
        idle += max(event["ts"] - busy_until, 0)
        busy_until = max(busy_until, event["ts"] + event["dur"])
    span = busy_until - events[0]["ts"]
    kernels: Counter[str] = Counter()
    for event in events:
        kernels[event["name"]] += event["dur"] / span
    kinds: Counter[str] = Counter()
    for name, share in kernels.items():
        kinds[next((kind for kind, marks in KINDS.items() if re.search(marks, name, re.I)), "other kernels")] += share
    return {
        "shares": dict(kinds.most_common(), idle=idle / span),
        "kernels": dict(kernels.most_common(LONGEST_KERNELS)),
    }
