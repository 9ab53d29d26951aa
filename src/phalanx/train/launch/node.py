"""`phalanx train` as the agent of one node.

A node's data and tokenizer: opened once for the whole job, and handed to every generation of its ranks.

So a restart looks at no glob, tokenizer or model folder, and what happens to those meanwhile changes nothing.
"""

import json
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from pathlib import Path

from phalanx.checkpoint.resume import saved_position
from phalanx.data.corpus import Corpus, content_digests, open_corpus
from phalanx.data.files import DataUnavailable
from phalanx.errors import ExcludedNode, InputError, RunError, TooFewNodes
from phalanx.health.sensors import hwmon_chips
from phalanx.health.timeouts import LEAST_HANG_SECONDS, STORAGE_SECONDS
from phalanx.plan.cluster.this_machine import host_memory_bytes, snapshot_copies, snapshot_room
from phalanx.runtime.agent.agent import Agent, AwakeClock, CoordinatorClient, WorkerSpec
from phalanx.runtime.agent.scans import ScanSpec
from phalanx.runtime.agent.telemetry import TelemetryReader
from phalanx.runtime.coordinator.coordinator import Coordinator
from phalanx.runtime.coordinator.rendezvous_timer import ElasticConfig
from phalanx.runtime.process.devices import Devices, find_devices
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.signals import StopRequest
from phalanx.runtime.process.threads import choose_threads
from phalanx.runtime.protocol import Inputs, JobOutcome
from phalanx.runtime.rendezvous.client import LocalCoordinatorClient, RemoteCoordinatorClient
from phalanx.runtime.rendezvous.lease import LeaderLease
from phalanx.runtime.rendezvous.server import CoordinatorRunner, JobFingerprint
from phalanx.runtime.rendezvous.wire import gloo_environment, is_loopback, open_port, own_address
from phalanx.runtime.schedulers.allocation import Allocation, fit_to_allocation, in_pod, read_allocation
from phalanx.runtime.snapshots import SnapshotStore
from phalanx.spec.config.load import load_run
from phalanx.spec.job import Job, jobs_by_nodes
from phalanx.spec.layout.layout import Layout
from phalanx.train.launch.preflight import explain_out_of_memory, planned_job, refuse_missing_devices
from phalanx.train.launch.session import Session

WORKER = "phalanx.train.worker"
SCAN = "phalanx.tools.doctor.scan"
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
    if outcome.excluded:
        raise ExcludedNode(outcome.message)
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
        self._peers: RemoteCoordinatorClient | None = None

    def run(self, run_file: Path, overrides: list[str]) -> JobOutcome:
        allocation = read_allocation()
        run = fit_to_allocation(load_run(run_file, overrides), allocation)
        devices, cluster = find_devices(run.train.device, self._server), run.cluster
        self._on_cpu = devices.type == "cpu"
        self._modules += [SCAN] if run.guard.admission else []
        if self._on_cpu:  # With an accelerator, these imports may open the device.
            self._modules += ["phalanx.train.launch.warm_compiler"] if run.train.compile else []
        for module in self._modules:
            self._server.preload(module)
        refuse_missing_devices(run, devices, needed=1)
        per_node = devices.most_ranks
        job = planned_job(run, devices, per_node and per_node * cluster.nodes, per_node)
        jobs_by_nodes(job)
        self._name = cluster.node or (allocation and allocation.name) or socket.gethostname()
        self._ranks = job.layout.ranks // cluster.nodes
        snapshot_store, self._inputs = SnapshotStore(self._ranks), NodeInputs(job, self._name)
        if cluster.nodes + cluster.spares > 1:
            link: CoordinatorClient = self._join_peers(job, allocation, snapshot_store)
        elif self._session.open(job, self._stop):
            self._inputs.adopt(self._session.corpus)
            host = CoordinatorRunner(self._coordinator(number=0, usurped=False), self._session, self._clock)
            self._stack.callback(host.close)
            link = LocalCoordinatorClient(host)
        else:
            return JobOutcome("finished")
        self._stack.callback(lambda: self._server.close())  # The ranks die before the baton and the folder are let go.
        self._stop.defer()
        outcome = Agent(
            self._worker_spec(job, devices), link, snapshot_store, self._live_server, self._stop, self._clock
        ).run()
        if kind := outcome.out_of_memory:
            # The other nodes must not wait for the planner's search before they hear that the job has ended.
            agreed = self._agreed_job()
            self._stack.close()
            message = explain_out_of_memory(outcome.message, kind, agreed, devices, self._ranks, outcome.nodes)
            return replace(outcome, message=message)
        return outcome

    def _join_peers(
        self, job: Job, allocation: Allocation | None, snapshot_store: SnapshotStore
    ) -> RemoteCoordinatorClient:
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
        lease = LeaderLease(job.run.run_dir, self._session.folder)
        port = open_port(address, preferred, lease.secret)
        snapshot_store.serve(port, lease.secret)
        reach = ", where only nodes on this machine can reach it" * is_loopback(address)
        self._session.display.say(f"Node {self._name} listens at {address}:{port.address[1]}{reach}.")
        decided = {"layout": asdict(job.layout), "micro_batch": job.micro_batch}
        fingerprint = JobFingerprint(_shared_settings(job, allocation), decided, self._session.folder.job_id)
        environment = gloo_environment(address)
        self._peers = RemoteCoordinatorClient(
            lease, port, fingerprint, self._become_leader, environment, self._clock, cluster.wait_seconds
        )
        self._stack.callback(self._peers.close)
        return self._peers

    @contextmanager
    def _become_leader(
        self, number: int, usurped: bool, last_may_live: bool
    ) -> Iterator[tuple[Coordinator, Session] | None]:
        self._session.job = self._agreed_job()
        taking_over = self._peers is not None and self._peers.answered
        with ExitStack() as stack:
            # Once ranks have run here, a signal must wait until their snapshots are saved.
            with nullcontext() if self._session.trained else self._stop.at_once():
                event_writer = stack.enter_context(self._session.writing(last_may_live, taking_over))
                if event_writer and not taking_over:
                    self._inputs.adopt(self._session.corpus)
            if self._peers and self._inputs.corpus:
                self._peers.fingerprint.decided["files"] = self._inputs.corpus.files
            yield (self._coordinator(number, usurped), event_writer) if event_writer else None

    def _coordinator(self, number: int, usurped: bool) -> Coordinator:
        cluster, past = self._session.job.run.cluster, self._session.past
        sizes = tuple(jobs_by_nodes(self._session.job))
        record = past.failures, past.watched_seconds, past.saved_step
        rules = ElasticConfig(sizes, cluster.spares, self._ranks, cluster.wait_seconds, *record)
        return Coordinator(rules, self._name, number, self._clock(), usurped)

    def _agreed_job(self) -> Job:
        """Under `layout: auto` nodes may plan differently, and the first coordinator's choice holds."""
        job = self._session.job
        if self._peers is None:
            return job
        layout, micro_batch = (self._peers.fingerprint.decided[key] for key in ("layout", "micro_batch"))
        return replace(job, layout=Layout(**layout | {"offload": tuple(layout["offload"])}), micro_batch=micro_batch)

    def _worker_spec(self, job: Job, devices: Devices) -> WorkerSpec:
        on_cpu, guard, fixed = self._on_cpu, job.run.guard, job.run.guard.hang_seconds
        scanned, limit = (1, CPU_SCAN_SECONDS) if on_cpu else (min(self._ranks, devices.count or 1), GPU_SCAN_SECONDS)
        telemetry_reader = None
        if guard.telemetry and (devices.uuids or hwmon_chips()):
            telemetry_reader = TelemetryReader(devices.uuids_by_rank(self._ranks))
            self._stack.callback(telemetry_reader.close)
        copies = snapshot_copies(self._peers is not None)
        return WorkerSpec(
            name=self._name,
            entry=f"{WORKER}:train_for_agent",
            argument_for=self._job_on,
            inputs=self._verdict_on_inputs,
            ranks=self._ranks,
            device_type=devices.type,
            # On CPUs the bits depend on the threads, which must then not depend on how the ranks are spread.
            threads=choose_threads(job.run.train.threads, devices.type, job.layout.ranks if on_cpu else self._ranks),
            snapshot_room=snapshot_room(host_memory_bytes(), on_cpu, copies) // (self._ranks * copies),
            frozen_seconds=LEAST_HANG_SECONDS if fixed == "auto" else fixed,
            say=self._session.display.say,
            scan=ScanSpec(f"{SCAN}:scan", devices.type, scanned, limit) if guard.admission else None,
            telemetry_reader=telemetry_reader,
            hardware=devices.identity() if in_pod() else "",
            claim=self._session.folder,
        )

    def _verdict_on_inputs(self) -> Inputs | None:
        return self._inputs.verdict(self._peers.fingerprint.decided.get("files") if self._peers else None)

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


TRIES, RETRY_SECONDS = 10, 0.5
"""Few, since a job's first start waits for the verdict on each of its nodes."""


class NodeInputs:
    def __init__(self, job: Job, node: str) -> None:
        self._job, self._node = job, node
        self.corpus: Corpus | None = None
        self._verdict: Inputs | None = None
        self._moved_at: float | None = None

    def adopt(self, corpus: Corpus) -> None:
        self.corpus, self._verdict = corpus, Inputs(content_digests(self._job, corpus))

    def verdict(self, files: dict[str, list[str]] | None) -> Inputs | None:
        """None until it is known. The first call with the job's list of `files` begins to open those."""
        if self._verdict is None and self._moved_at is None and files:
            self._note_progress()
            threading.Thread(target=self._join, args=(files,), name="inputs", daemon=True).start()
        if self._verdict is None and self._moved_at and time.monotonic() - self._moved_at > STORAGE_SECONDS:
            return Inputs(refusal=f"Node {self._node} has been opening the job's data for two hours. Check its mounts.")
        return self._verdict

    def _join(self, files: dict[str, list[str]]) -> None:
        for tries_left in reversed(range(TRIES)):
            try:
                self.adopt(open_corpus(self._job, saved_position(self._job.run.run_dir), self._note_progress, files))
                return
            except InputError as error:
                if not (tries_left and isinstance(error, DataUnavailable)):
                    self._verdict = Inputs(refusal=f"Node {self._node} cannot read the job's data: {error}")
                    return
            time.sleep(RETRY_SECONDS)

    def _note_progress(self, *_: int) -> None:
        self._moved_at = time.monotonic()
