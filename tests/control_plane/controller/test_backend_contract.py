"""The Kubernetes FleetStore and PodProvider pass their contracts, on kopf's watches of a real API server."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import pytest

from rollout_fleet.client.connection.kubernetes_api import KubernetesFleetApi
from rollout_fleet.controller.kubernetes.liveness import WatchChecker
from rollout_fleet.controller.kubernetes.provider import KubernetesPodProvider
from rollout_fleet.controller.kubernetes.store import KubernetesStore
from rollout_fleet.controller.kubernetes.watches import SELECTORS, watch_cluster
from rollout_fleet.controller.specs.settings import Settings
from rollout_fleet.kube.client import Kube
from tests.support.contracts.backend_contract import FleetStoreContract, PodProviderContract
from tests.support.kubectl import fleet_manifest
from tests.support.waiting import eventually

SETTINGS = Settings("example.test/rollout-fleet", {"cuda": "example.test/vllm"})


@pytest.fixture(scope="module")
def caches(admin, installation):
    """Watches the cluster in the operator's place, on a thread. Yields each fleet's cache by its key."""
    caches, running = {}, []

    async def watch():
        running.append(asyncio.current_task())
        with contextlib.suppress(asyncio.CancelledError):
            await watch_cluster(caches.setdefault, WatchChecker(SELECTORS), None, 30)

    with installation.without_operator(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", installation.kubeconfig)
        thread = threading.Thread(target=asyncio.run, args=[watch()])
        thread.start()
        (task,) = eventually(lambda: running)
        yield caches
        task.get_loop().call_soon_threadsafe(task.cancel)
        thread.join()


@pytest.fixture
async def place(caches, kubectl, installation, monkeypatch):
    """The user is the cluster's admin, and the backend has only the operator's rights."""

    def create_fleet_again():
        kubectl("delete", "rr", "policy", "--cascade=foreground")
        kubectl.apply(fleet_manifest())

    kubectl.apply(fleet_manifest())
    cache = eventually(lambda: caches.get((kubectl.namespace, "policy")))
    api = await KubernetesFleetApi.open("policy", kubectl.namespace, None)
    monkeypatch.setenv("KUBECONFIG", installation.kubeconfig)
    kube = await Kube.connect()
    yield SimpleNamespace(
        api=api,
        store=KubernetesStore(kube, cache),
        provider=KubernetesPodProvider(kube, cache, SETTINGS),
        open_store=lambda: KubernetesStore(kube, cache),
        create_fleet_again=create_fleet_again,
        events=lambda name: [reason for _, reason in kubectl.events(name)],
    )
    await api.close()
    await kube.close()


class TestKubernetesStore(FleetStoreContract):
    pass


class TestKubernetesPodProvider(PodProviderContract):
    pass
