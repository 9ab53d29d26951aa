"""What is asked of the planner: a model or a run file, and options, made into one definite job on definite hardware.

The options of `phalanx plan`, checked. Each takes a Python value, or the text that a person would type.
"""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import ValidationError

from phalanx.errors import InputError
from phalanx.plan.cluster.hardware import Hardware, Precision, load_hardware, with_network
from phalanx.plan.cluster.this_machine import hardware_without_torch, snapshot_copies
from phalanx.plan.search.space import MOST_PIPELINE_RANKS, SearchSpace
from phalanx.plan.workload import Workload
from phalanx.spec.config.load import load_run
from phalanx.spec.config.messages import explain, nearest, shown
from phalanx.spec.config.moe import Dispatch, LayerShare, PlacementName
from phalanx.spec.config.run import ClusterSettings, Degree, LayoutSettings, Name, RunFile, Size
from phalanx.spec.config.values import Amount, Settings, Switch, as_word, real, whole
from phalanx.spec.hf.source import ModelSource, read_model
from phalanx.spec.job import Job, read_run_model, resolve_job
from phalanx.spec.layout.layout import Layout, with_implied_offloads
from phalanx.spec.optimizer_state import states_per_weight

_ELSEWHERE_CALLED = {"vpp": "chunks", "zero_stage": "zero", "fsdp": "zero", "mbs": "micro_batch"}


class PlanOptions(Settings):
    hardware: Name | None = None
    gpus: Degree | None = None
    seq_len: Size | None = None
    global_batch: Size | None = None
    micro_batch: Size | None = None
    layout: Any = None
    fix: Any = None
    tokens: Amount | None = None
    precision: Precision | None = None
    compile: Switch | None = None
    gpus_per_node: Degree | None = None
    network_gbps: Annotated[float, real(positive=True, below=1e9)] | None = None
    price: Annotated[float, real(below=1e9)] | None = None
    dispatch: Dispatch | None = None
    placement: PlacementName | None = None
    farskip: LayerShare | None = None
    top: Annotated[int, whole(1, 100)] = 5


def read_options(given: Mapping[str, Any]) -> PlanOptions:
    try:
        return PlanOptions.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as problems:
        error = problems.errors()[0]
        key = str(error["loc"][0])
        if error["type"] == "extra_forbidden":
            raise InputError(f"{shown(key)} is not an option. Use {', '.join(PlanOptions.model_fields)}.") from None
        raise InputError(explain(error).replace(key, f"--{key.replace('_', '-')}", 1)) from None


def read_layout(given: Any, option: str) -> LayoutSettings:
    """From a mapping, or from text such as `tp=2,pp=4,offload=optimizer+activations`."""
    settings = dict(given) if isinstance(given, Mapping) else _pairs(str(given), option)
    for key in settings:
        if key not in (known := list(LayoutSettings.model_fields)):
            guess = _ELSEWHERE_CALLED.get(key) or nearest(str(key), [*known, "micro_batch"])
            fix = f"Did you mean {guess}?" if guess else f"The settings are {', '.join(known)}."
            raise InputError(
                f"{option}: {shown(key)} is not a layout setting. "
                + ("Use --micro-batch." if guess == "micro_batch" else fix)
            )
    try:
        return LayoutSettings.model_validate(settings)
    except ValidationError as problems:
        raise InputError(f"{option}: {explain(problems.errors()[0])}") from None


def _pairs(text: str, option: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    key = ""
    for word in re.findall(r"[^\s,]+", re.sub(r"\s*=\s*", "=", re.sub(r"[\[\]'\"]", "", text.lower()))):
        if key == "offload" and "=" not in word:  # the rest of a list
            settings[key] = f"{settings[key]}+{word}"
            continue
        key, equals, value = word.removeprefix("layout.").partition("=")
        if not equals:
            raise InputError(f"{option}: {shown(word)} must be key=value, as in tp=2,pp=4,zero=1,recompute=full.")
        if key in settings:
            raise InputError(f"{option}: {shown(key)} is set twice. Keep one.")
        settings[key] = value or None
    if not settings:
        raise InputError(f"{option} is empty. Give settings such as tp=2,pp=4, or leave it out.")
    return settings


DEFAULT_HARDWARE = "h100-sxm"
USUAL_SEQ_LEN, USUAL_STEP_TOKENS = 4096, 2**22
USUAL_CPU_SEQ_LEN, USUAL_CPU_BATCH = 256, 16
MOST_STAGES = 1024


@dataclass(frozen=True)
class PlanRequest:
    job: Job
    """Where a search is asked for, its layout is only a stand-in."""
    space: SearchSpace
    layout: Layout | None
    """None asks for a search."""
    tokens: int | None
    top: int
    from_run_file: bool
    assumed: list[str]
    """Options that were not given, with the values taken."""


def make_request(source: str | os.PathLike[str], overrides: Sequence[str], given: Mapping[str, Any]) -> PlanRequest:
    options = read_options(given)
    from_run_file = Path(source).suffix.lower() in (".yaml", ".yml")
    run, model, hardware = (_from_run_file if from_run_file else _from_model)(source, overrides, options)
    hardware = _adjusted(hardware, options, run)
    moe = options.model_dump(include={"dispatch", "placement", "farskip"}, exclude_none=True)
    run = run.model_copy(update={"moe": run.moe.model_copy(update=moe)})

    searches = run.auto_layout or not from_run_file
    settings = run.layout
    if options.layout is not None:
        searches = as_word(options.layout) == "auto"
        settings = LayoutSettings() if searches else read_layout(options.layout, "--layout")
    fixed = {}
    if options.fix is not None:
        if options.layout is not None and not searches:
            raise InputError("--layout costs one layout, and --fix narrows a search. Give one of them.")
        searches, settings, fixed = True, LayoutSettings(), _fixed(options.fix)

    ranks = options.gpus or _ranks(run, settings, hardware, from_run_file)
    if options.gpus:
        run = run.model_copy(update={"cluster": ClusterSettings()})
    per_node = ranks and (hardware.ranks_per_node(ranks) if run.cluster.nodes == 1 else ranks // run.cluster.nodes)
    job = resolve_job(run.with_layout(settings, run.train.micro_batch), ranks, per_node, model)
    _refuse_the_unplannable(job.layout, hardware)

    # A run file's layout is costed with the micro-batch that `train` would take.
    as_trained = from_run_file and not searches
    space = search_space(job, hardware, fixed)
    space = replace(space, micro_batch=job.micro_batch) if as_trained else space
    taken = {"hardware": hardware.name, "gpus": space.ranks}
    if not from_run_file:
        taken |= {"seq_len": space.workload.seq_len, "global_batch": space.workload.global_batch}
    assumed = [f"--{key.replace('_', '-')} {value}" for key, value in taken.items() if getattr(options, key) is None]
    tokens = options.tokens or (job.timeline.total_tokens if from_run_file else None)
    layout = None if searches else job.layout
    return PlanRequest(job, space, layout, tokens, options.top, from_run_file, [] if from_run_file else assumed)


def search_space(job: Job, hardware: Hardware, fixed: Mapping[str, Any]) -> SearchSpace:
    """A ramp is planned at its largest batch. Under exact numerics the micro-batch must not depend on the ranks."""
    train, data, moe = job.run.train, job.run.data, job.run.moe
    ranks, cluster = job.layout.ranks, job.run.cluster
    per_node = ranks // cluster.nodes if cluster.nodes > 1 else hardware.ranks_per_node(ranks)
    precision = ("fp32" if hardware.on_cpu else "bf16") if train.precision == "auto" else train.precision
    workload = Workload(
        shape=job.shape,
        seq_len=data.seq_len,
        global_batch=job.timeline.batches[-1],
        precision=precision,
        compiled=bool(train.compile),
        exact=train.numerics == "exact",
        deterministic=train.numerics != "fast",
        attention=train.attention,
        optimizer_states=states_per_weight(job.run.optimizer, job.shape),
        document_mask=data.document_mask,
        balance=moe.balance,
        dispatch="plain" if moe.dispatch == "auto" else moe.dispatch,
        placement=moe.placement,
        slots=0 if moe.slots == "auto" else moe.slots,
        node_ranks=per_node if moe.node_ranks == "auto" else moe.node_ranks,
    )
    has_peers = cluster.nodes + cluster.spares > 1 or ranks > hardware.ranks_per_node(ranks)
    copies = snapshot_copies(has_peers) if job.run.checkpoint.snapshots else 0
    return SearchSpace(
        workload, hardware, ranks, job.micro_batch if workload.exact else train.micro_batch, fixed, copies
    )


def run_with(job: Job, layout: Layout, micro_batch: int) -> RunFile:
    return job.run.with_layout(LayoutSettings(**asdict(layout)), micro_batch)


def _from_run_file(
    path: str | os.PathLike[str], overrides: Sequence[str], options: PlanOptions
) -> tuple[RunFile, ModelSource, Hardware]:
    keys = {
        "data.seq_len": options.seq_len,
        "train.global_batch": options.global_batch,
        "train.micro_batch": options.micro_batch,
        "train.precision": options.precision,
        "train.compile": options.compile,
    }
    overrides = [*overrides, *(f"{key}={value}" for key, value in keys.items() if value is not None)]
    run = load_run(Path(path), overrides)
    model = read_run_model(run, planning=True)
    if options.hardware:
        return run, model, load_hardware(options.hardware)
    if not run.cluster.hardware:
        return run, model, hardware_without_torch(run.train.device)
    try:
        return run, model, load_hardware(run.cluster.hardware)
    except InputError as error:
        raise InputError(f"{run.origin}: cluster.hardware: {error}") from None


def _from_model(
    source: str | os.PathLike[str], overrides: Sequence[str], options: PlanOptions
) -> tuple[RunFile, ModelSource, Hardware]:
    if overrides:
        raise InputError(
            f"{shown(overrides[0])} can override only a run file, which ends in .yaml. "
            "With a model, use options such as --seq-len and --layout."
        )
    model, hardware = read_model(source, planning=True), load_hardware(options.hardware or DEFAULT_HARDWARE)
    seq_len = options.seq_len or min(model.max_positions, USUAL_CPU_SEQ_LEN if hardware.on_cpu else USUAL_SEQ_LEN)
    usual_batch = USUAL_CPU_BATCH if hardware.on_cpu else USUAL_STEP_TOKENS // seq_len
    batch = options.global_batch or max(usual_batch, (options.gpus or 1) // 8, options.micro_batch or 1)
    if (options.micro_batch or 1) > batch:
        raise InputError(f"--micro-batch ({options.micro_batch}) is more than --global-batch ({batch}). Lower it.")
    train = {"steps": 1, "global_batch": batch, "micro_batch": options.micro_batch}
    train |= options.model_dump(include={"precision", "compile"}, exclude_none=True)
    data = {"train": "never opened", "seq_len": seq_len}
    run = RunFile.model_validate({"model": {"source": model.location}, "data": data, "train": train})
    run._origin = "--layout"
    return run, model, hardware


def _adjusted(hardware: Hardware, options: PlanOptions, run: RunFile) -> Hardware:
    asked = run.cluster.ranks_per_node
    if options.gpus_per_node:
        hardware = replace(hardware, devices_per_node=options.gpus_per_node)
    elif isinstance(asked, int) and not hardware.on_cpu and not options.gpus:
        hardware = replace(hardware, devices_per_node=asked)
    if options.network_gbps:
        if hardware.rail_link is None:
            raise InputError(f"--network-gbps: {hardware.name} is one machine. Add a rail_link to its hardware file.")
        hardware = with_network(hardware, options.network_gbps)
    return hardware if options.price is None else replace(hardware, price_per_hour=(options.price, options.price))


def _fixed(given: Any) -> dict[str, Any]:
    fixed = read_layout(given, "--fix").model_dump(exclude_unset=True, exclude_none=True)
    if "offload" in fixed:
        fixed["offload"] = with_implied_offloads(fixed["offload"])
    return fixed


def _ranks(run: RunFile, settings: LayoutSettings, hardware: Hardware, from_run_file: bool) -> int | None:
    """Without --gpus: what the file or the layout states (None), or else whole nodes."""
    if settings.dp or run.cluster.ranks_per_node != "auto" or (hardware.on_cpu and from_run_file):
        return None
    whole_nodes = run.cluster.nodes * hardware.devices_per_node
    return whole_nodes if from_run_file else math.lcm(whole_nodes, settings.tp * settings.pp * settings.cp)


def _refuse_the_unplannable(layout: Layout, hardware: Hardware) -> None:
    if layout.pp > MOST_PIPELINE_RANKS * 2 or layout.stages > MOST_STAGES:
        raise InputError(
            f"layout.pp={layout.pp} makes {layout.stages:,} stages, and the planner simulates at most "
            f"{MOST_PIPELINE_RANKS * 2} pipeline ranks and {MOST_STAGES:,} stages. Lower layout.pp or layout.chunks."
        )
    if not hardware.on_cpu and hardware.rail_link is None and layout.ranks > hardware.devices_per_node:
        raise InputError(
            f"{hardware.name} is one node of {hardware.devices_per_node} devices, and the plan needs {layout.ranks}. "
            "Add a rail_link to its hardware file, or lower --gpus."
        )
