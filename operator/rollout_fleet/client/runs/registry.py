"""The runs that one connection has begun."""

from contextlib import AsyncExitStack

from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.client.runs.run import AsyncRun


class RunRegistry:
    """Knows which run a connection samples for, and closes the earlier ones in good time."""

    def __init__(self) -> None:
        self.current: AsyncRun | None = None
        """The run that the connection samples for."""
        self._open: list[AsyncRun] = []
        """The newest run, after the earlier ones that still have something to close."""

    async def activate(self, run: AsyncRun, first_version: AsyncPublication) -> AsyncRun:
        """Makes a new run the current one, and returns it, once the fleet serves its first version."""
        earlier_runs = self._open
        self.supersede(run.epoch)
        self._open = [each for each in earlier_runs if not each._is_idle]
        self._open.append(run)
        run._pipeline.start()
        try:
            first_version._awaited = True
            for earlier in earlier_runs:
                await earlier._free(with_process_groups=earlier._is_idle)
            await first_version.wait()
        except Exception:
            await run._close(patient=False)
            raise
        # Not before now, or other threads would wait to sample from a first version that may be refused.
        if run is self._open[-1]:
            self.current = run
        return run

    def supersede(self, epoch: int) -> None:
        """Ends the current run, since the connection itself has claimed `epoch`. Sampling goes on."""
        if self.current:
            self.current._supersede(epoch)
        self.current = None

    async def close(self, *, patient: bool) -> None:
        """Closes every run, even if closing one of them raises. See `AsyncRun._close` for `patient`."""
        async with AsyncExitStack() as closing:
            for run in self._open:
                closing.push_async_callback(run._close, patient=patient)
