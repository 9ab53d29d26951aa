"""An ordinary training loop on a `transformers` model, sharded by one line. It needs no download.

torchrun --nproc-per-node 2 examples/own_loop.py --out trained
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import phalanx

SEQ_LEN, MICRO_BATCH, MICRO_BATCHES = 64, 4, 2

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--zero", type=int, default=3)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--out", type=Path, help="a folder for the trained model")
options = parser.parse_args()

# A small model that learns Python, byte by byte. `from_pretrained` works in the same way.
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=176, num_hidden_layers=2, num_attention_heads=4)
text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
torch.manual_seed(0)
model = phalanx.shard(AutoModelForCausalLM.from_config(config), zero=options.zero)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

rank = dist.get_rank()
generator = torch.Generator().manual_seed(rank)
for step in range(1, options.steps + 1):
    for turn in range(MICRO_BATCHES):
        starts = torch.randint(len(text) - SEQ_LEN, (MICRO_BATCH, 1), generator=generator)
        tokens = text[starts + torch.arange(SEQ_LEN)].to(model.device)
        with nullcontext() if turn == MICRO_BATCHES - 1 else model.no_sync():
            loss = model(tokens, labels=tokens, use_cache=False).loss
            (loss / MICRO_BATCHES).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step}: loss {loss.item():.3f}")

if options.out:
    weights = phalanx.full_state_dict(model)
    if rank == 0:
        plain = AutoModelForCausalLM.from_config(config)
        plain.load_state_dict(weights)
        plain.save_pretrained(options.out)
