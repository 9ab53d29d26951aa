"""`phalanx train` as the agent of one node."""

import json
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from phalanx.cli.node_inputs import NodeInputs
from phalanx.cli.out_of_memory import explain_out_of_memory
from phalanx.cli.preflight import planned_job, refuse_missing_devices
from phalanx.cli.session import Session
from phalanx.data import Corpus
from phalanx.errors import BarredNode, InputError, RunError, TooFewNodes
from phalanx.fleet.address import gloo_environment, is_loopback, open_port, own_address
from phalanx.fleet.agent import Agent, Duty, Link
from phalanx.fleet.alone import Alone
from phalanx.fleet.baton import Baton
from phalanx.fleet.clock import AwakeClock
from phalanx.fleet.coordinator import Coordinator
from phalanx.fleet.devices import Devices, find_devices
from phalanx.fleet.environment import choose_threads
from phalanx.fleet.gauges import Gauges
from phalanx.fleet.host import Host
from phalanx.fleet.muster import Rules
from phalanx.fleet.office import Terms
from phalanx.fleet.peers import Peers
from phalanx.fleet.protocol import Inputs, Outcome
from phalanx.fleet.scanner import Routine
from phalanx.fleet.scheduler import Allocation, fit_to_allocation, in_pod, read_allocation
from phalanx.fleet.server import ForkServer
from phalanx.fleet.signals import StopRequest
from phalanx.fleet.vault import Vault
from phalanx.health.patience import LEAST_SECONDS
from phalanx.health.sensors import hwmon_chips
from phalanx.plan.this_machine import host_memory_bytes, snapshot_copies, snapshot_room
from phalanx.spec.job import Job
from phalanx.spec.layout import Layout
from phalanx.spec.load import load_run
from phalanx.spec.sizes import jobs_by_nodes

WORKER = "phalanx.train.worker"
SCAN = "phalanx.doctor.scan"
CPU_SCAN_SECONDS, GPU_SCAN_SECONDS = 30.0, 120.0


def train_as_one_node(run_file: Path, overrides: list[str], session: Session, stop: StopRequest) -> bool:
    """Returns True if the run is finished, and False if it was stopped."""
    with ExitStack() as stack:
        node = _Node(session, stop, stack)
        outcome = node.run(run_file, overrides)
    if outcome.summary:
        session.summary, session.trained = outcome.summary, True
    elif outcome.message and outcome.status != "refused":
        session.catch_up()
    if outcome.status == "stopped":
        session.parting_words = outcome.message
    if outcome.barred:
        raise BarredNode(outcome.message)
    if outcome.too_few_nodes:
        raise TooFewNodes(outcome.message)
    if outcome.status in ("failed", "refused"):
        raise (RunError if outcome.status == "failed" else InputError)(outcome.message)
    return outcome.status == "finished"


class _Node:
    def __init__(self, session: Session, stop: StopRequest, stack: ExitStack) -> None:
        self._session, self._stop, self._stack, self._clock = session, stop, stack, AwakeClock()
        self._server = ForkServer()  # First of all, so that PyTorch is imported while the input is checked.
        stack.callback(lambda: self._server.close())
        self._modules = [WORKER]
        self._peers: Peers | None = None

    def run(self, run_file: Path, overrides: list[str]) -> Outcome:
        allocation = read_allocation()
        run = fit_to_allocation(load_run(run_file, overrides), allocation)
        devices, cluster = find_devices(run.train.device, self._server), run.cluster
        self._on_cpu = devices.type == "cpu"
        self._modules += [SCAN] if run.guard.admission else []
        if self._on_cpu:  # With an accelerator, these imports may open the device.
            self._modules += ["phalanx.train.warm_compiler"] if run.train.compile else []
        for module in self._modules:
            self._server.preload(module)
        refuse_missing_devices(run, devices, needed=1)
        per_node = devices.most_ranks
        job = planned_job(run, devices, per_node and per_node * cluster.nodes, per_node)
        jobs_by_nodes(job)
        self._name = cluster.node or (allocation and allocation.name) or socket.gethostname()
        self._ranks = job.layout.ranks // cluster.nodes
        vault, self._inputs = Vault(self._ranks), NodeInputs(job, self._name)
        if cluster.nodes + cluster.spares > 1:
            link: Link = self._join_peers(job, allocation, vault)
        elif self._session.open(job, self._stop):
            self._inputs.adopt(self._session.corpus)
            host = Host(self._coordinator(number=0, usurped=False), self._session, self._clock)
            self._stack.callback(host.close)
            link = Alone(host)
        else:
            return Outcome("finished")
        self._stack.callback(lambda: self._server.close())  # The ranks die before the baton and the folder are let go.
        self._stop.patient = True
        outcome = Agent(self._duty(job, devices), link, vault, self._live_server, self._stop, self._clock).run()
        if kind := outcome.out_of_memory:
            # The other nodes must not wait for the planner's search before they hear that the job has ended.
            agreed = self._agreed_job()
            self._stack.close()
            message = explain_out_of_memory(outcome.message, kind, agreed, devices, self._ranks, outcome.nodes)
            return replace(outcome, message=message)
        return outcome

    def _join_peers(self, job: Job, allocation: Allocation | None, vault: Vault) -> Peers:
        cluster = job.run.cluster
        if cluster.rendezvous:
            host, _, port_number = cluster.rendezvous.rpartition(":")
            hosts, preferred = [host], int(port_number)
        elif allocation:
            hosts, preferred = allocation.hosts, allocation.port
        else:
            raise InputError(
                f"{job.run.origin}: cluster.rendezvous is needed with several nodes and no scheduler. "
                "Set it to one node's address and a port, such as node0:29400."
            )
        address = own_address(hosts, cluster.wait_seconds)
        self._session.claim(job, self._stop, shared=True)
        baton = Baton(job.run.run_dir, self._session.folder)
        port = open_port(address, preferred, baton.secret)
        vault.serve(port, baton.secret)
        reach = ", where only nodes on this machine can reach it" * is_loopback(address)
        self._session.display.say(f"Node {self._name} listens at {address}:{port.address[1]}{reach}.")
        decided = {"layout": asdict(job.layout), "micro_batch": job.micro_batch}
        terms = Terms(_shared_settings(job, allocation), decided, self._session.folder.job_id)
        environment = gloo_environment(address)
        self._peers = Peers(baton, port, terms, self._take_office, environment, self._clock, cluster.wait_seconds)
        self._stack.callback(self._peers.close)
        return self._peers

    @contextmanager
    def _take_office(
        self, number: int, usurped: bool, last_may_live: bool
    ) -> Iterator[tuple[Coordinator, Session] | None]:
        self._session.job = self._agreed_job()
        taking_over = self._peers is not None and self._peers.answered
        with ExitStack() as stack:
            # Once ranks have run here, a signal must wait until their snapshots are saved.
            with nullcontext() if self._session.trained else self._stop.at_once():
                journal = stack.enter_context(self._session.writing(last_may_live, taking_over))
                if journal and not taking_over:
                    self._inputs.adopt(self._session.corpus)
            if self._peers and self._inputs.corpus:
                self._peers.terms.decided["files"] = self._inputs.corpus.files
            yield (self._coordinator(number, usurped), journal) if journal else None

    def _coordinator(self, number: int, usurped: bool) -> Coordinator:
        cluster, past = self._session.job.run.cluster, self._session.past
        sizes = tuple(jobs_by_nodes(self._session.job))
        record = past.failures, past.watched_seconds, past.saved_step
        rules = Rules(sizes, cluster.spares, self._ranks, cluster.wait_seconds, *record)
        return Coordinator(rules, self._name, number, self._clock(), usurped)

    def _agreed_job(self) -> Job:
        """Under `layout: auto` nodes may plan differently, and the first coordinator's choice holds."""
        job = self._session.job
        if self._peers is None:
            return job
        layout, micro_batch = (self._peers.terms.decided[key] for key in ("layout", "micro_batch"))
        return replace(job, layout=Layout(**layout | {"offload": tuple(layout["offload"])}), micro_batch=micro_batch)

    def _duty(self, job: Job, devices: Devices) -> Duty:
        on_cpu, guard, fixed = self._on_cpu, job.run.guard, job.run.guard.hang_seconds
        scanned, limit = (1, CPU_SCAN_SECONDS) if on_cpu else (min(self._ranks, devices.count or 1), GPU_SCAN_SECONDS)
        gauges = None
        if guard.telemetry and (devices.uuids or hwmon_chips()):
            gauges = Gauges(devices.uuids_by_rank(self._ranks))
            self._stack.callback(gauges.close)
        copies = snapshot_copies(self._peers is not None)
        return Duty(
            name=self._name,
            entry=f"{WORKER}:train_for_agent",
            argument_for=self._job_on,
            inputs=self._verdict_on_inputs,
            ranks=self._ranks,
            device_type=devices.type,
            # On CPUs the bits depend on the threads, which must then not depend on how the ranks are spread.
            threads=choose_threads(job.run.train.threads, devices.type, job.layout.ranks if on_cpu else self._ranks),
            snapshot_room=snapshot_room(host_memory_bytes(), on_cpu, copies) // (self._ranks * copies),
            frozen_seconds=LEAST_SECONDS if fixed == "auto" else fixed,
            say=self._session.display.say,
            scan=Routine(f"{SCAN}:scan", devices.type, scanned, limit) if guard.admission else None,
            gauges=gauges,
            hardware=devices.identity() if in_pod() else "",
            claim=self._session.folder,
        )

    def _verdict_on_inputs(self) -> Inputs | None:
        return self._inputs.verdict(self._peers.terms.decided.get("files") if self._peers else None)

    def _job_on(self, nodes: int) -> tuple[Job, Corpus | None]:
        if self._peers and self._peers.coordinator_elsewhere:
            self._session.trained = True
            self._session.display.say(f"Node {self._name} starts its ranks, as one of {nodes}.")
        job = self._agreed_job()
        # Ranks that only save may be on any number of nodes, and have no use for a layout.
        return jobs_by_nodes(job).get(nodes, job), self._inputs.corpus

    def _live_server(self) -> ForkServer:
        if not self._server.alive:
            self._server = ForkServer()
            for module in self._modules:
                self._server.preload(module)
        return self._server


def _shared_settings(job: Job, allocation: Allocation | None) -> dict[str, object]:
    """By dotted key. A node that differs in any of them belongs to another job."""
    settings: dict[str, object] = {"ranks": job.layout.ranks, "the scheduler's job": allocation and allocation.job}
    for section, values in json.loads(job.run.model_dump_json()).items():
        keys = {f"{section}.{key}": value for key, value in values.items()} if isinstance(values, dict) else None
        settings |= keys or {section: values}
    own = ("cluster.node", "cluster.rendezvous", *(["train.micro_batch"] if job.run.auto_layout else []))
    return {key: value for key, value in settings.items() if key not in own}
