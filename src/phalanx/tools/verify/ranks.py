"""Launches the ranks on which `phalanx verify` runs its trials."""

from phalanx.errors import InputError, RunError
from phalanx.runtime.process.devices import Devices, find_devices
from phalanx.runtime.process.fork_server import ForkServer
from phalanx.runtime.process.launch import RanksHung, launch
from phalanx.tools.verify.trial import Trial, TrialReadings

WORKER = "phalanx.tools.verify.worker"


class Ranks:
    """Keeps one fork server for all trials, so that PyTorch is imported once."""

    def __init__(self) -> None:
        self._server: ForkServer | None = None

    def devices(self, wanted: str) -> Devices:
        return find_devices(wanted, self._serving())

    def run(self, trial: Trial, device_type: str) -> list[TrialReadings]:
        """Returns each rank's readings. A failure or a hang is raised as a `RunError` that says where it was."""
        ranks, entry = trial.job.layout.ranks, f"{WORKER}:examine"
        try:
            return launch(ranks, entry, trial, device_type=device_type, server=self._serving(), detect_hangs=True)
        except (InputError, RunError) as error:
            self.close()  # A failed launch takes its server with it.
            if isinstance(error, RanksHung):
                raise RunError(f"{error}\nOn a slow machine, raise --timeout.") from None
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
