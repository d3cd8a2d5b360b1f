"""The children that follow from a fleet's spec. They are built once for each spec, not at every pass."""

from dataclasses import dataclass

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.controller.specs import children
from rollout_fleet.controller.specs.children import Child
from rollout_fleet.controller.specs.settings import Settings
from rollout_fleet.controller.specs.spec_hash import spec_hash


@dataclass(frozen=True)
class Workloads:
    made_from: tuple[str, int, str, str, str | None]
    spec_hash: str
    claim_template: Child | None
    network: list[Child]
    stateful_set: Child | None
    """None if no image is known for the engine."""
    rest: list[Child]

    @classmethod
    def of(
        cls,
        fleet: RolloutReplica,
        token: str,
        api_key: str,
        commit: str | None,
        settings: Settings,
        last: "Workloads | None",
    ) -> "Workloads":
        made_from = fleet.metadata.uid, fleet.metadata.generation, token, api_key, commit
        if last and last.made_from == made_from:
            return last
        image = fleet.spec.engine.image or settings.engine_images.get(fleet.spec.engine.device)
        return cls(
            made_from,
            spec_hash(fleet, token),
            children.build_claim_template(fleet),
            [children.build_network_policy(fleet), *children.build_services(fleet)],
            children.build_stateful_set(fleet, token, image, settings, commit) if image else None,
            [children.build_gateway(fleet, token, api_key, settings), *children.build_budgets(fleet)],
        )
