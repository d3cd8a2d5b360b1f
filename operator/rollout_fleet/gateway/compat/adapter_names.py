"""Decides which versions may answer a request that names an adapter which a trainer has loaded.

An engine holds only the newest adapter, and an agent would serve that under any name. Sampled tokens carry
their version, so a running request may go on under a later adapter. A prompt's logprobs carry none, so they
come from the adapter that was named or not at all.
"""

import re

from rollout_fleet.gateway.continuation.request import GenerationRequest
from rollout_fleet.protocol.http import BadRequest
from rollout_fleet.protocol.replica import AgentSpec
from rollout_fleet.protocol.version_constraint import VersionConstraint

_TRL_POLICY = re.compile(r"trl-policy-v[0-9]+")
"""TRL gives its one policy a new name at each sync. Its workers keep the name that a request or an episode
began with, over retries and turns, and they stop at a 404."""


class AdapterGone(Exception):
    """The request names an adapter that the fleet does not hold any more."""


def narrow_to_adapter(
    constraint: VersionConstraint, request: GenerationRequest, agent_spec: AgentSpec
) -> VersionConstraint:
    """Returns the constraint with which a request gets the adapter that it names, if it names one."""
    name = request.model
    if name is None or name not in agent_spec.model_names:
        return constraint
    needs_exact = request.scores_prompt or constraint.exact
    held = (agent_spec.target, agent_spec.candidate)
    if named := next((update for update in held if update and update.model_name == name), None):
        if not needs_exact:
            return VersionConstraint(max(constraint.lowest, named.version))
        if not constraint.allows(named.version):
            raise BadRequest(f"The adapter {name!r} is version {named.version}, but a header names another.")
        return VersionConstraint(named.version, exact=True)
    if _TRL_POLICY.fullmatch(name) and not needs_exact:
        return constraint
    newest = f"{agent_spec.target.model_name!r} or " if agent_spec.target.model_name else ""
    raise AdapterGone(
        f"The adapter {name!r} has been replaced, and the fleet keeps only the newest. "
        f"For the present policy, name {newest}the fleet."
    )
