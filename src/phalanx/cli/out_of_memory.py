"""The one message with which a run ends that has run out of memory."""

from phalanx.cli.preflight import hardware_for
from phalanx.fleet.devices import Devices
from phalanx.plan.out_of_memory import advise
from phalanx.spec.job import Job
from phalanx.spec.sizes import jobs_by_nodes
from phalanx.store import list_checkpoints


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
