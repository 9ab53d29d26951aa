"""The same job on fewer nodes. Only the data axis gives way, so the batch, the micro-batch and the data order stay."""

import math
from dataclasses import replace

from phalanx.errors import InputError
from phalanx.spec.job import Job
from phalanx.spec.layout_rules import layout_problem


def jobs_by_nodes(job: Job) -> dict[int, Job]:
    """For each node count from `min_nodes` to `nodes` on which the layout works."""
    cluster, layout = job.run.cluster, job.layout
    jobs = {cluster.nodes: job}
    for nodes in range(cluster.min_nodes or cluster.nodes, cluster.nodes):
        dp, left_over = divmod(layout.dp * nodes, cluster.nodes)
        smaller = replace(layout, dp=dp, replicas=math.gcd(layout.replicas, dp))
        if not left_over and layout_problem(job.shape, smaller) is None:
            jobs[nodes] = replace(job, layout=smaller)
    if len(jobs) == 1 and cluster.min_nodes not in (None, cluster.nodes):
        raise InputError(
            f"{job.run.origin}: cluster.min_nodes is {cluster.min_nodes}, but a job shrinks only along layout.dp, and "
            f"{layout.describe()} fits no count of nodes from there to {cluster.nodes - 1}. "
            "Remove cluster.min_nodes, use cluster.spares, or give layout.dp more of the ranks."
        )
    return jobs
