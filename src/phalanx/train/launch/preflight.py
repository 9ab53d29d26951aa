"""Checks a run's checkpoint and inputs before any rank starts. Nothing of an existing run changes until all pass."""

from collections.abc import Callable
from dataclasses import replace
from os.path import lexists

from phalanx.checkpoint.directory import Checkpoint, list_checkpoints
from phalanx.checkpoint.resume import resume_checkpoint, saved_position
from phalanx.checkpoint.retention import looks_whole
from phalanx.checkpoint.rollbacks import read_rollbacks
from phalanx.data.corpus import Corpus, open_corpus
from phalanx.data.tokenizer import TOKENIZER_FILES
from phalanx.errors import InputError
from phalanx.events.display import Display
from phalanx.events.log import FILE_NAME as LOG
from phalanx.spec.config.faults import refuse_impossible_faults
from phalanx.spec.config.resolved import RESOLVED
from phalanx.spec.hf.weights import find_weights
from phalanx.spec.job import Job
from phalanx.spec.model.farskip import farskip_fraction
from phalanx.spec.model.shape import shape_differences
from phalanx.storage.attention_choices import read_attention_choices
from phalanx.storage.dispatch_choices import read_choices
from phalanx.train.launch.first_start import refuse_unstated_init
from phalanx.train.launch.resume_checks import refuse_changes_without_effect


def newest_checkpoint(job: Job) -> Checkpoint | None:
    """Returns the checkpoint that the run will resume from, and refuses it if it holds another model."""
    checkpoint = resume_checkpoint(job.run.run_dir)
    if checkpoint is None:
        return None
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


def ends_the_run(checkpoint: Checkpoint, job: Job) -> bool:
    return looks_whole(checkpoint) and job.timeline.finished(checkpoint.step, checkpoint.metadata.tokens)


def check_inputs(
    job: Job, newest: Checkpoint | None, display: Display, check_folder: Callable[[], None] = lambda: None
) -> Corpus:
    """Opens the data, tokenising it if need be, and the pretrained weights."""

    def show(done: int, total: int) -> None:
        check_folder()
        display.show_tokenising(done, total)

    _refuse_to_overwrite(job)
    refuse_impossible_faults(job)
    refuse_unstated_init(job.run, job.model)
    # Reading the ledgers refuses one that is damaged, or from a later release.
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


def _refuse_to_overwrite(job: Job) -> None:
    """Refuses to replace a tokenizer that no run wrote. `run_dir` may be a folder of the user's own, with a tokenizer
    where a run keeps its copy.
    """
    run_dir = job.run.run_dir
    if not any(lexists(run_dir / name) for name in (LOG, RESOLVED)) and not list_checkpoints(run_dir):
        files = (run_dir / "tokenizer" / name for name in TOKENIZER_FILES)
        if file := next(filter(lexists, files), None):
            raise InputError(
                f"{job.run.origin}: run_dir: the run would replace {file}, which no run wrote. Choose another run_dir."
            )
