"""The Kubernetes PodProvider in clusters that cannot give a hybrid fleet its GPU claim."""

from collections import defaultdict

import pytest

from rollout_fleet.controller.backend import Credentials, DesiredPods
from rollout_fleet.controller.kubernetes.cache import WatchCache
from rollout_fleet.controller.kubernetes.provider import KubernetesPodProvider
from rollout_fleet.controller.specs.settings import Settings
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from tests.unit.controller.fleets import fleet


class RefusingKube(Kube):
    """A client whose API server answers every call with one status."""

    def __init__(self, status):
        self.session = self
        self._status = status

    async def call(self, *_):
        raise KubeError(self._status, "It is refused.")


@pytest.mark.parametrize(
    ("status", "reason", "words"),
    [(403, "Forbidden", "ResourceClaimTemplate: It is refused."), (404, "InvalidSpec", "Kubernetes 1.34")],
    ids=["the operator may not read claim templates", "the cluster has no such kind"],
)
async def test_a_hybrid_fleet_says_why_it_gets_no_claim_template(status, reason, words):
    cache = WatchCache(("default", "policy"), defaultdict(dict))
    provider = KubernetesPodProvider(RefusingKube(status), cache, Settings("image", {"cuda": "vllm"}))
    hybrid = fleet(hybrid={"trainer": {"image": "trainer"}})

    provisioning = await provider.ensure(DesiredPods(hybrid, Credentials("token", "key"), 1))

    assert provisioning.problem.reason == reason
    assert words in provisioning.problem.message
