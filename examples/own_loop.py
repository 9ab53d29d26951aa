"""An ordinary training loop on a `transformers` model, sharded by one line. It needs no download.

torchrun --nproc-per-node 2 examples/own_loop.py --out trained --checkpoints checkpoints
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import AutoModelForCausalLM, LlamaConfig

import phalanx

SEQ_LEN, MICRO_BATCH, MICRO_BATCHES, SAVE_EVERY = 64, 4, 2, 10

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--zero", type=int, default=3)
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--out", type=Path, help="a folder for the trained model")
parser.add_argument("--checkpoints", type=Path, help="a folder to save to, and to resume from")
options = parser.parse_args()

# A small model that learns Python, byte by byte. `from_pretrained` works in the same way.
config = LlamaConfig(vocab_size=256, hidden_size=64, intermediate_size=176, num_hidden_layers=2, num_attention_heads=4)
text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
torch.manual_seed(0)
model = phalanx.shard(AutoModelForCausalLM.from_config(config), zero=options.zero)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def state_at(step):
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments, "step": step}


# A save writes .metadata last, so a folder without one was cut short.
saved = sorted(options.checkpoints.glob("step-*/.metadata")) if options.checkpoints else []
done = 0
if saved:
    state = state_at(0)
    dcp.load(state, checkpoint_id=saved[-1].parent)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    done = state["step"]

rank = dist.get_rank()
for step in range(done + 1, options.steps + 1):
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + rank)  # So the data needs no saving.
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
    if options.checkpoints and step % SAVE_EVERY == 0:
        dcp.save(state_at(step), checkpoint_id=options.checkpoints / f"step-{step:09}")

if options.out:
    weights = phalanx.full_state_dict(model)
    if rank == 0:
        plain = AutoModelForCausalLM.from_config(config)
        plain.load_state_dict(weights)
        plain.save_pretrained(options.out)
