"""Bugs that the checker must catch. Each is planted in the processes of one program."""

from rollout_fleet.agent.admission.gate import Gate
from rollout_fleet.agent.engine.vllm.driver import VllmEngine
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import ApplyMethod


def no_salt(program):
    """The agent keeps its cache salt across a swap."""
    if program == "agent":
        Gate.renew_salt = lambda self: None


def no_proof_after_a_restart(program):
    """The agent takes a new engine to hold what the last one held."""
    load, engines = VllmEngine.load, []

    async def trusting(self, *arguments):
        if self in engines or not engines:
            engines.append(self)
            return await load(self, *arguments)
        engines.append(self)
        return ApplyMethod.RELOAD

    if program == "agent":
        VllmEngine.load = trusting


def no_fencing(program):
    """The operator takes syncs from any epoch."""
    if program == "operator":
        RolloutReplica.claimed_epoch = property(lambda self: 0)


BUGS = {bug.__name__: bug for bug in (no_salt, no_proof_after_a_restart, no_fencing)}
