"""`phalanx sbatch`."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from phalanx.cli.arguments import Overrides, RunPath
from phalanx.errors import InputError
from phalanx.events.terminal import harmless

if TYPE_CHECKING:
    from phalanx.spec.config.run import RunFile

WARNING_SECONDS = 300
LONGEST_WARNING_SECONDS = 65535

_ENDING = r"""
# A job that has ended this many times in a row without a new checkpoint is not requeued again.
most_fruitless=3

checkpoints() { ls -- "$run_dir/checkpoints" 2>/dev/null; }
a_node_said() { grep -qF -- "$1" "$answers"; }
leave() { echo "phalanx sbatch: $2" >&2; exit "$1"; }

answers=$(mktemp) || exit 1
trap 'rm -f -- "$answers"' EXIT
before=$(checkpoints)
step= cancelled=
trap 'kill -USR1 $step 2>/dev/null' USR1
trap 'cancelled=1' TERM

# One agent a node. When one is lost the others carry on, whatever the site's defaults say.
srun --ntasks-per-node=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} --cpu-bind=none --export=ALL \
    --no-kill --kill-on-bad-exit=0 --wait=0 --output=all --error=all "${train[@]}" >"$answers" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # A signal cuts `wait` short.
wait "$step"
status=$?

# srun gives its worst task's status, which may be that of a node that the run did without.
a_node_said '"status": "finished"' && exit 0
if a_node_said '"too_few_nodes": true'; then
    why="too few nodes were left"
elif a_node_said '"status": "stopped"' || ((status == 75 || status == 128 + $(kill -l USR1))); then
    why="the run has stopped, and can resume" status=75
else
    exit "$status"
fi

# Slurm would requeue even a cancelled job.
if [[ $cancelled || $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == @(CANCELLED|COMPLETING) ]]; then
    leave "$status" "Slurm is ending the job. Submit this script again to resume."
fi
tally=$run_dir/.requeues-v1-$SLURM_JOB_ID
if [[ $(checkpoints) != "$before" ]]; then
    rm -f -- "$tally"
elif ! { mkdir -p -- "$run_dir" && echo >>"$tally"; } || (($(wc -l <"$tally") >= most_fruitless)); then
    leave 1 "$why, but the job keeps ending without a new checkpoint. It is not requeued."
fi
echo "phalanx sbatch: $why. Requeueing job $SLURM_JOB_ID." >&2
scontrol requeue "$SLURM_JOB_ID" || leave "$status" "Slurm refused. Submit this script again to resume."
exit "$status"
"""


def sbatch(
    run_file: RunPath,
    overrides: Overrides = None,
    nodes: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: cluster.nodes plus cluster.spares.")
    ] = None,
    gpus_per_node: Annotated[str | None, typer.Option(metavar="[TYPE:]N", help="Such as 8 or h100:8.")] = None,
    time: Annotated[str | None, typer.Option(help="The limit of each turn, such as 4:00:00 or 2-0.")] = None,
    partition: Annotated[str | None, typer.Option(help="Slurm's partition.")] = None,
    account: Annotated[str | None, typer.Option(help="The account to charge.")] = None,
    cpus_per_task: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="CPUs on each node. Default: whole nodes, with all memory.")
    ] = None,
    job_name: Annotated[str | None, typer.Option(help="Default: the name of run_dir.")] = None,
    output: Annotated[str | None, typer.Option(help="The job's log. Default: Slurm's, slurm-%j.out.")] = None,
    warning_seconds: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=LONGEST_WARNING_SECONDS,
            metavar="N",
            help=f"Time to finish a step and save before the limit. Default: {WARNING_SECONDS}, or a fifth of --time.",
        ),
    ] = None,
) -> None:
    """Print a Slurm script that trains the run, saving and requeueing until it is done. Pipe it to sbatch."""
    from phalanx.runtime.schedulers.allocation import Allocation, fit_to_allocation
    from phalanx.spec.config.load import load_run

    run = load_run(run_file, overrides or [])
    nodes = nodes or run.cluster.nodes + run.cluster.spares
    run = fit_to_allocation(run, Allocation(source="--nodes", nodes=nodes))
    _check_layout(run, _gpu_count(gpus_per_node))
    options = {
        "job-name": job_name or harmless(run.run_dir.name).replace("\n", " ").replace("\t", " "),
        "nodes": nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": gpus_per_node,
        "cpus-per-task": cpus_per_task,
        **({} if cpus_per_task else {"exclusive": True, "mem": 0}),
        "time": time,
        "partition": partition,
        "account": account,
        "output": output,
        "open-mode": "append",
        "signal": f"B:USR1@{_warning(time, warning_seconds)}",
        "requeue": True,
        "no-kill": True,
    }
    train = [sys.executable, "-P", "-m", "phalanx", "train", "--json", str(run_file.absolute()), *(overrides or [])]
    lines = [
        "#!/bin/bash",
        *(_directive(name, value) for name, value in options.items() if value is not None),
        "",
        f"cd {_quoted(str(Path.cwd()))} || exit 2",
        f"run_dir={_quoted(str(run.run_dir))}",
        f"train=({' '.join(map(_quoted, train))})",
    ]
    sys.stdout.buffer.write(os.fsencode("\n".join(lines) + _ENDING))
    sys.stdout.flush()
    if not gpus_per_node and run.train.device != "cpu":
        print("note: the script asks for no GPUs. Give --gpus-per-node if your cluster needs that.", file=sys.stderr)
    if sys.stdout.isatty():
        print("note: nothing was submitted. Add `| sbatch` to this command.", file=sys.stderr)


def _check_layout(run: "RunFile", gpus: int | None) -> None:
    """A mistake is better found now than after hours in the queue. Without the GPUs' number, only the model is read."""
    from phalanx.spec.job import jobs_by_nodes, read_run_model, resolve_job
    from phalanx.train.launch.first_start import refuse_unstated_init

    on_cpu = run.train.device == "cpu"
    if not run.auto_layout and (gpus or on_cpu or run.cluster.ranks_per_node != "auto"):
        per_node = None if on_cpu else gpus
        jobs_by_nodes(resolve_job(run, per_node and per_node * run.cluster.nodes, per_node))
    refuse_unstated_init(run, read_run_model(run))


def _gpu_count(gpus: str | None) -> int | None:
    if gpus is None:
        return None
    if not (found := re.fullmatch(r"(?:[^:,\s]+:)?([1-9][0-9]{0,3})", gpus)):
        raise InputError(f"--gpus-per-node is {gpus[:40]!r}. Give a count, or a type and a count, such as h100:8.")
    return int(found[1])


def _warning(time: str | None, asked: int | None) -> int:
    limit = _limit_seconds(time) if time is not None else None
    if limit is None:
        return asked or WARNING_SECONDS
    if asked and asked >= limit:
        raise InputError(f"--warning-seconds is {asked}, which leaves none of --time {time} to train. Lower it.")
    return asked or min(WARNING_SECONDS, limit // 5)


def _limit_seconds(time: str) -> int | None:
    """None for no limit."""
    if time.lower() in ("unlimited", "infinite"):
        return None
    if not (found := re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", time)):
        raise InputError(
            f"--time is {time[:40]!r}. Give minutes, HOURS:MM:SS or DAYS-HOURS, such as 90, 4:00:00 or 2-0."
        )
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return -(-seconds // 60) * 60 or None  # Slurm rounds up to minutes.


def _quoted(word: str) -> str:
    """For bash, and on one line, so that sbatch takes no part of it for a directive."""
    return re.sub(r"[\x01-\x1f]", lambda found: f"'$'\\x{ord(found[0]):02x}''", shlex.quote(word))


def _directive(name: str, value: object) -> str:
    """sbatch reads these lines by rules of its own: a backslash escapes, and nothing can hold a line break."""
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if not text or "\n" in text or harmless(text) != text:
        raise InputError(f"--{name} must be one line of printable text, and is {text[:40]!r}.")
    if not re.fullmatch(r"[\w@%+:,./-]+", text):
        text = '"' + re.sub(r'[\\"]', r"\\\g<0>", text) + '"'
    return f"#SBATCH --{name}={text}"
