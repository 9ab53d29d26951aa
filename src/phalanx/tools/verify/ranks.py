"""The processes that trials run on."""

from phalanx.errors import InputError, RunError
from phalanx.runtime.process.devices import Devices, find_devices
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.launch import launch
from phalanx.tools.verify.trial import Trial, TrialReadings
from phalanx.tools.verify.watchdog import RollCall

WORKER = "phalanx.tools.verify.worker"


class Ranks:
    """Keeps one fork server for all trials, so that PyTorch is imported once."""

    def __init__(self) -> None:
        self._server: ForkServer | None = None

    def devices(self, wanted: str) -> Devices:
        return find_devices(wanted, self._serving())

    def run(self, trial: Trial, device_type: str) -> list[TrialReadings]:
        count = trial.job.layout.ranks
        try:
            return launch(
                count,
                f"{WORKER}:examine",
                trial,
                device_type=device_type,
                report=RollCall(count),
                server=self._serving(),
            )
        except (InputError, RunError):
            self.close()  # A failed launch takes its server with it.
            raise

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None

    def _serving(self) -> ForkServer:
        if self._server is None:
            self._server = ForkServer()
            self._server.preload(WORKER)
        return self._server
