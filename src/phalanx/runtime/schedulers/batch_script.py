"""Writes the Slurm batch script that trains a run, and that saves and requeues it at each time limit.

The script's text is in `batch_script.sh`. This file checks the options, and quotes them for sbatch and for bash.
"""

import math
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from string import Template

from phalanx.errors import InputError
from phalanx.events.terminal import harmless
from phalanx.spec.config.run import RunFile
from phalanx.spec.job import jobs_by_nodes, resolve_job

WARNING_SECONDS = 300
"""By default the job is told this long before its time limit to save and stop."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """What the job asks of Slurm. None leaves an option to the site's default."""

    job_name: str
    nodes: int
    gpus_per_node: str | None = None
    cpus_per_task: int | None = None
    time: str | None = None
    partition: str | None = None
    account: str | None = None
    output: str | None = None
    warning_seconds: int | None = None


class _ScriptTemplate(Template):
    delimiter = "@@"  # The dollar sign is bash's.


def batch_script(run_file: Path, overrides: Sequence[str], run_dir: Path, options: BatchOptions) -> str:
    """Returns a script that runs `phalanx train` with this interpreter, from the present folder."""
    train = [sys.executable, "-P", "-m", "phalanx", "train", "--json", str(run_file.absolute()), *overrides]
    text = (resources.files(__package__) / "batch_script.sh").read_text(encoding="utf-8")
    return _ScriptTemplate(text).substitute(
        directives="\n".join(_directives(options)),
        folder=_quoted(str(Path.cwd())),
        run_dir=_quoted(str(run_dir)),
        train=" ".join(map(_quoted, train)),
    )


def check_layout(run: RunFile, options: BatchOptions) -> None:
    """Refuses a layout that cannot run on these nodes, which is better found now than after hours in the queue."""
    gpus = _gpu_count(options.gpus_per_node) if options.gpus_per_node is not None else None
    on_cpu = run.train.device == "cpu"
    ranks_are_known = gpus or on_cpu or run.cluster.ranks_per_node != "auto"
    if run.auto_layout or not ranks_are_known:
        return
    if gpus and not on_cpu:
        jobs_by_nodes(resolve_job(run, gpus * run.cluster.nodes, gpus))
    else:
        jobs_by_nodes(resolve_job(run))


def time_limit_seconds(time: str) -> int | None:
    """Reads a time limit as sbatch does. Returns None for no limit."""
    if time.lower() in ("unlimited", "infinite"):
        return None
    found = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", time)
    if not found:
        raise InputError(
            f"--time is {time[:40]!r}. Give minutes, HOURS:MM:SS or DAYS-HOURS, such as 90, 4:00:00 or 2-0."
        )
    days, parts = found[1], [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 60 * math.ceil(seconds / 60) or None  # Slurm rounds up to minutes, and takes 0 for no limit.


def _directives(options: BatchOptions) -> list[str]:
    whole_nodes = not options.cpus_per_task
    values = {
        "job-name": options.job_name,
        "nodes": options.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": options.gpus_per_node,
        "cpus-per-task": options.cpus_per_task,
        "exclusive": True if whole_nodes else None,
        "mem": 0 if whole_nodes else None,
        "time": options.time,
        "partition": options.partition,
        "account": options.account,
        "output": options.output,
        "open-mode": "append",
        "signal": f"B:USR1@{_warning_seconds(options)}",
        "requeue": True,
        "no-kill": True,
    }
    return [_directive(name, value) for name, value in values.items() if value is not None]


def _directive(name: str, value: object) -> str:
    """Returns one `#SBATCH` line. sbatch reads these lines by rules of its own: a backslash escapes, and nothing can
    hold a line break.
    """
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if not text or "\n" in text or harmless(text) != text:
        raise InputError(f"--{name} must be one line of printable text, and is {text[:40]!r}.")
    if not re.fullmatch(r"[\w@%+:,./-]+", text):
        text = '"' + re.sub(r'[\\"]', r"\\\g<0>", text) + '"'
    return f"#SBATCH --{name}={text}"


def _warning_seconds(options: BatchOptions) -> int:
    asked = options.warning_seconds
    limit = time_limit_seconds(options.time) if options.time is not None else None
    if limit is None:
        return asked or WARNING_SECONDS
    if asked and asked >= limit:
        raise InputError(
            f"--warning-seconds is {asked}, which leaves none of --time {options.time} to train. Lower it."
        )
    return asked or min(WARNING_SECONDS, limit // 5)


def _gpu_count(gpus: str) -> int:
    found = re.fullmatch(r"(?:[^:,\s]+:)?([1-9][0-9]{0,3})", gpus)
    if not found:
        raise InputError(f"--gpus-per-node is {gpus[:40]!r}. Give a count, or a type and a count, such as h100:8.")
    return int(found[1])


def _quoted(word: str) -> str:
    """Quotes a word for bash, and on one line, so that sbatch takes no part of it for a directive."""
    return re.sub(r"[\x01-\x1f]", lambda found: f"'$'\\x{ord(found[0]):02x}''", shlex.quote(word))
