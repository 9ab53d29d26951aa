"""What is checked and written before any rank starts. Nothing of an existing run changes until every check passes.

The one message with which a run ends that has run out of memory.
"""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import takewhile
from os.path import lexists
from pathlib import Path
from typing import Any

import yaml

from phalanx.checkpoint.directory import Checkpoint, DamagedCheckpoint, list_checkpoints
from phalanx.checkpoint.hf.model_record import FILE_NAME as MODEL_RECORD
from phalanx.checkpoint.resume import saved_position
from phalanx.checkpoint.retention import looks_whole
from phalanx.checkpoint.rollbacks import read_rollbacks, surviving_checkpoints
from phalanx.cli.progress import Display
from phalanx.data.corpus import Corpus, open_corpus
from phalanx.data.tokenizer import TOKENIZER_FILES, Tokenizer
from phalanx.errors import InputError
from phalanx.events.log import FILE_NAME as LOG
from phalanx.plan.cluster.hardware import Hardware
from phalanx.plan.cluster.this_machine import host_memory_bytes, local_hardware
from phalanx.plan.search.auto_layout import settle_job
from phalanx.plan.search.out_of_memory import advise
from phalanx.runtime.process.devices import Devices, refuse_sharing_without_a_gpu
from phalanx.runtime.schedulers.torchrun import under_torchrun
from phalanx.spec.config.faults import refuse_impossible_faults
from phalanx.spec.config.resolved import RESOLVED
from phalanx.spec.config.run import RunFile
from phalanx.spec.hf.weights import find_weights
from phalanx.spec.job import Job, jobs_by_nodes, resolve_job, settings_of
from phalanx.spec.model.farskip import farskip_fraction
from phalanx.spec.model.shape import shape_differences
from phalanx.storage.attention_choices import read_attention_choices
from phalanx.storage.dispatch_choices import read_choices
from phalanx.storage.lock import LOCK, RunLock, claim_run_dir
from phalanx.train.launch.first_start import refuse_unstated_init
from phalanx.train.launch.resume_checks import refuse_another_tokenizer, refuse_changes_without_effect

TOKEN_BYTES_WORTH_KEEPING = 2**24
LEAST_RANK_BYTES = 2**27


def refuse_missing_devices(run: RunFile, devices: Devices, needed: int) -> None:
    refuse_sharing_without_a_gpu(devices)
    if devices.most_ranks is not None and devices.most_ranks < needed:
        raise InputError(
            f"{run.origin}: train.device: PyTorch finds {devices.count} {devices.type} devices on this node, and the "
            f"job needs {needed}. Start no more ranks than there are devices, or set train.device to cpu. "
            "To try a layout on fewer GPUs, add --share-gpu."
        )


def hardware_for(run: RunFile, devices: Devices, ranks_per_node: int | None) -> Hardware:
    """This node as the planner sees it. Ranks that share a device share its memory."""
    hardware = local_hardware(devices.type, devices.count, devices.name, devices.memory_bytes)
    if devices.shared and devices.count:
        ranks_here = ranks_per_node or resolve_job(run.with_layout(run.layout, None)).layout.ranks // run.cluster.nodes
        hardware = replace(hardware, memory_bytes=hardware.memory_bytes // math.ceil(ranks_here / devices.count))
    return hardware


def planned_job(run: RunFile, devices: Devices, ranks: int | None, ranks_per_node: int | None) -> Job:
    try:
        job = settle_job(run, ranks, ranks_per_node, hardware_for(run, devices, ranks_per_node))
    except InputError as error:
        asked = (run.layout.dp or 1) * run.layout.cp * run.layout.tp * run.layout.pp
        if devices.most_ranks and ranks and asked > ranks and not under_torchrun():
            raise InputError(f"{error} (or add --share-gpu, to try this layout on the GPUs at hand)") from None
        raise
    # With no devices to count, a cluster's run file would fork thousands of ranks on a login node.
    here, most = job.layout.ranks // run.cluster.nodes, host_memory_bytes() // LEAST_RANK_BYTES
    if ranks is None and here > most:
        raise InputError(
            f"{run.origin}: the layout would start {here:,} ranks on this node, and its memory holds {most:,}. "
            "Lower layout.dp x cp x tp x pp, or check the layout here with `phalanx verify`."
        )
    return job


@contextmanager
def claim(run: RunFile, shared: bool) -> Iterator[RunLock]:
    """Holds the folder. If it was made for this job and nothing came of that, it is removed again."""
    run_dir = run.run_dir
    made = list(takewhile(lambda folder: not lexists(folder), [run_dir, *run_dir.parents]))
    with claim_run_dir(run_dir, shared, fallbacks=[Path(run.origin).absolute().parent]) as lock:
        worthless = {LOCK, "data"}
        try:
            yield lock
        except InputError:
            if not shared:  # The ranks may refuse too. Had they started, the settings would be here as well.
                worthless |= {LOG, "tokenizer", MODEL_RECORD}
            raise
        finally:
            with suppress(OSError):
                if made and lock.claim.in_place() and _holds_nothing_but(worthless, run_dir):
                    shutil.rmtree(run_dir)
                    for folder in made[1:]:
                        folder.rmdir()


def newest_checkpoint(job: Job) -> Checkpoint | None:
    """The newest whose manifest can be read, once it is known to hold the same model."""
    for checkpoint in surviving_checkpoints(job.run.run_dir):
        with suppress(DamagedCheckpoint):
            shape, rewired = checkpoint.metadata.shape, checkpoint.metadata.farskip_layers
            if differences := shape_differences(shape, replace(job.shape, farskip_layers=rewired)):
                key = "moe.limit" if all(each.startswith("experts.limit") for each in differences) else "model.source"
                raise InputError(
                    f"{job.run.origin}: {key} gives another model than {job.run.run_dir} has trained: "
                    f"{'; '.join(differences)}. Restore it, or choose another run_dir."
                )
            if job.run.moe.distill and not rewired:
                raise InputError(
                    f"{job.run.origin}: run_dir: {job.run.run_dir} holds an ordinary run. Export it, name that folder "
                    "as model.source, and give the conversion a run_dir of its own."
                )
            if rewired != job.shape.farskip_layers:
                raise InputError(
                    f"{job.run.origin}: moe.farskip rewires {job.shape.farskip_layers} layers, but {job.run.run_dir} "
                    f"has trained with {rewired}. Set moe.farskip={farskip_fraction(rewired, job.shape)}, or "
                    "choose another run_dir. To convert a run's model, export it and name that as model.source."
                )
            return checkpoint
    return None


def ends_the_run(checkpoint: Checkpoint, job: Job) -> bool:
    return looks_whole(checkpoint) and job.timeline.finished(checkpoint.step, checkpoint.metadata.tokens)


def check_inputs(
    job: Job, newest: Checkpoint | None, display: Display, check_folder: Callable[[], None] = lambda: None
) -> Corpus:
    """Opens the data, tokenising it if need be, and the pretrained weights."""

    def show(done: int, total: int) -> None:
        check_folder()
        display.advance(f"Tokenising: {done / 1e6:,.0f} of {total / 1e6:,.0f} MB", done, total)

    _refuse_to_overwrite(job)
    refuse_impossible_faults(job)
    refuse_unstated_init(job.run, job.model)
    read_rollbacks(job.run.run_dir)
    read_choices(job.run.run_dir)
    read_attention_choices(job.run.run_dir)
    if newest:
        refuse_changes_without_effect(job, newest)
    corpus = open_corpus(job, saved_position(job.run.run_dir), show)
    display.end_bar()
    if newest:
        corpus.train.start(newest.metadata.data)  # Refuses data that cannot go on from there.
    # A teacher is read at every start.
    if job.run.moe.distill or (job.run.model.init == "pretrained" and not list_checkpoints(job.run.run_dir)):
        find_weights(job.model)
    return corpus


def save_tokenizer(job: Job, tokenizer: Tokenizer | None, resuming: bool) -> list[str]:
    """Keeps `RUN_DIR/tokenizer` for `export`, changing a file only by renaming a whole one over it.

    Returns the files that a resume has changed, such as a chat template. One that would change the tokens is refused.
    """
    folder = job.run.run_dir / "tokenizer"
    resuming = resuming and (folder / "tokenizer.json").is_file()
    if resuming and not tokenizer:
        return []
    try:
        with tempfile.TemporaryDirectory(prefix=".tokenizer-", dir=job.run.run_dir) as name:
            fresh = Path(name)
            if tokenizer:
                tokenizer.save(fresh)
                folder.mkdir(exist_ok=True)
            if resuming:
                refuse_another_tokenizer(job, folder, fresh)
            changed = [file for file in TOKENIZER_FILES if _contents(fresh / file) != _contents(folder / file)]
            for file in changed:
                if (fresh / file).exists():
                    (fresh / file).replace(folder / file)
                else:
                    (folder / file).unlink()
            return changed if resuming else []
    except OSError as error:
        raise InputError(
            f"{job.run.origin}: run_dir: cannot write {folder} ({error.strerror}). Free space, or choose another."
        ) from None


def save_settings(job: Job, run_dir: Path | None = None) -> None:
    """With `run_dir`, they are written there, and name that folder in place of the job's own."""
    run_dir = run_dir or job.run.run_dir
    settings: dict[str, Any] = settings_of(job) | {"run_dir": str(run_dir)}
    settings["guard"]["on_incident"] = secret = job.run.guard.on_incident
    text = "# The settings of the run's latest start.\n" + yaml.safe_dump(settings, sort_keys=False)
    partial = run_dir / f".{RESOLVED}.partial"
    try:
        partial.unlink(missing_ok=True)
        partial.touch(0o600 if secret else 0o666)
        partial.write_text(text, encoding="utf-8")
        partial.replace(run_dir / RESOLVED)
    finally:
        partial.unlink(missing_ok=True)


def _refuse_to_overwrite(job: Job) -> None:
    """`run_dir` may be a folder of the user's own, with a tokenizer where a run keeps its copy."""
    run_dir = job.run.run_dir
    if not any(lexists(run_dir / name) for name in (LOG, RESOLVED)) and not list_checkpoints(run_dir):
        for file in filter(lexists, (run_dir / "tokenizer" / name for name in TOKENIZER_FILES)):
            raise InputError(
                f"{job.run.origin}: run_dir: the run would replace {file}, which no run wrote. Choose another run_dir."
            )


def _holds_nothing_but(worthless: set[str], run_dir: Path) -> bool:
    """Text that took long to tokenise is kept for the next attempt."""
    if {path.name for path in run_dir.iterdir()} - worthless:
        return False
    return sum(path.stat().st_size for path in run_dir.glob("data/*")) < TOKEN_BYTES_WORTH_KEEPING


def _contents(file: Path) -> bytes | None:
    return file.read_bytes() if file.exists() else None


def explain_out_of_memory(evidence: str, kind: str, job: Job, devices: Devices, ranks_per_node: int, nodes: int) -> str:
    """`kind` is the failure's. `job` is the run at its full size, and `nodes` how many it had when it failed."""
    newest = next(iter(list_checkpoints(job.run.run_dir)), None)
    saved = f"Step {newest.step} is saved, and the run resumes from there. " if newest else ""
    if nodes < job.run.cluster.nodes and job.run.cluster.min_nodes:
        advice = (
            f"The job had shrunk to {nodes} of its {job.run.cluster.nodes} nodes, which gives each rank more to hold. "
            f"Add this to the command:\n  cluster.min_nodes={min(size for size in jobs_by_nodes(job) if size > nodes)}"
        )
    else:
        hardware = hardware_for(job.run, devices, ranks_per_node)
        advice = advise(job, hardware, ranks_per_node, on_host=kind != "device memory")
    return f"{evidence}\n{saved}{advice}"
