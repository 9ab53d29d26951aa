"""SmolLM2-135M from the model hub, on real text, through the CUDA path with the default guards."""

import argparse
import shutil

from support import warm
from support.emulated_cuda.training import Run, assert_same_losses
from support.outside import hub_folder
from tokenizers import Tokenizer

from phalanx.events.reader import read_events

RUN = """\
model: {source: HuggingFaceTB/SmolLM2-135M, init: pretrained}
data: {train: text.txt, validation: held.txt, seq_len: 24}
train: {steps: 3, global_batch: 2, micro_batch: 2, precision: fp32, compile: false, sample_tokens: 0}
optimizer: {lr: 1e-4, warmup_steps: 0}
"""


def train_on_the_device(folder):
    warm.phalanx("train", folder / "run.yaml", f"run_dir={folder / 'runs' / 'cuda'}", "train.device=cuda")


def test_it_has_the_losses_of_the_cpu_run(emulated, tmp_path):
    tokenizer = Tokenizer.from_file(str(hub_folder() / "tokenizer.json"))
    tokens = tokenizer.encode(argparse.__doc__).ids
    (tmp_path / "text.txt").write_text(tokenizer.decode(tokens[:160]))
    (tmp_path / "held.txt").write_text(tokenizer.decode(tokens[200:260]))
    (tmp_path / "run.yaml").write_text(RUN)

    on_the_cpu = (f"run_dir={tmp_path / 'runs' / 'cpu'}", "train.device=cpu", "checkpoint.snapshots=false")
    try:
        with warm.running("train", tmp_path / "run.yaml", *on_the_cpu) as meanwhile:
            emulated(train_on_the_device, tmp_path, devices=1, waits=1)
            meanwhile.ends_with(0)
        run, expected = (Run(list(read_events(tmp_path / "runs" / device))) for device in ("cuda", "cpu"))
    finally:
        shutil.rmtree(tmp_path / "runs", ignore_errors=True)  # pytest would keep these 3 GB

    print(f"Losses on the emulated device: {run.losses}\nLosses on the CPU: {expected.losses}")
    assert_same_losses(run, expected, tolerance=1e-4)
    assert run.losses[0] < 5, "a model with wrong weights could not read English"
    assert not run.of("incident")
