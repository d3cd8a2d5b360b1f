"""A fleet to break, with a real API server, operators, agents and gateways around simulated engines."""

import asyncio
import base64
import contextlib
import itertools
from functools import cache, partial

from rollout_fleet import AsyncFleet, FleetError
from rollout_fleet.agent.sources.peers import OFFER_PATH
from rollout_fleet.api.meta import COMPONENT_LABEL, GATEWAY
from rollout_fleet.client.connection.kubernetes_api import KubernetesFleetApi
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.protocol.replica import AGENT_PORT
from rollout_fleet.runtime.network import open_session
from tests.faults import programs
from tests.faults.checker import FALSE_LABEL, STALE_CACHE, Violation
from tests.faults.containers import Container, Freezer
from tests.faults.history import Published
from tests.faults.links import Link
from tests.faults.load import (
    AGENT_CONTROL_PATHS,
    GATEWAY_CONTROL_PATHS,
    call_without_token,
    record_replica,
    record_syncs,
)
from tests.support.kubectl import RUNNING, fleet_manifest, sync_manifest
from tests.support.models.toy_tokens import fingerprint, token_for
from tests.support.models.toy_weights import save_toy, toy_tensors
from tests.support.processes import loopback_address
from tests.support.waiting import soon

_PEER_READS = b"GET " + OFFER_PATH.rpartition("/")[0].encode()


@cache
def _weights(version):
    return fingerprint(toy_tensors(version.version))


def check_tokens(answer, served):
    """A simulated token shows the weights that sampled it, and those that made the KV that it read."""
    for position, (token, version) in enumerate(zip(answer.token_ids, answer.versions, strict=True)):
        likely = (version, answer.oldest_version, *answer.versions[:position])
        contexts = itertools.chain(likely, served)
        context = next(
            (c for c in contexts if token_for(_weights(version), _weights(c), position) == token), None
        )
        where = f"Token {position} of request {answer.request}, labelled {version},"
        if context is None:
            yield Violation(FALSE_LABEL, f"{where} is not from those weights.")
        elif context < (answer.oldest_version if programs.policy_of(version.version) == "Keep" else version):
            yield Violation(STALE_CACHE, f"{where} read KV of {context}.")
        else:
            continue
        return


class SimulatedTestbed:
    check_tokens = staticmethod(check_tokens)

    def __init__(self, installation, api_server_pid, folder, history, bug=None):
        self.replicas = [f"policy-{index}" for index in range(3)]
        self._installation = installation
        self._namespace = installation.kubectl.namespace
        self._api_server = Freezer(api_server_pid)
        self._folder = folder
        self._history = history
        self._bug = bug
        self._containers = {name: [] for name in ("operator", "agent", "engine", "gateway", "trainer")}
        self._links = []
        self._damagers = 0
        self._stack = contextlib.AsyncExitStack()
        self.faults = {
            **{f"kill {name}": partial(self._hold, name, Container.killed) for name in self._containers},
            **{f"freeze {name}": partial(self._hold, name, Container.frozen) for name in self._containers},
            "fill a volume": partial(self._hold, "agent", Container.without_room),
            "kill an agent that is cut off and has a full volume": self._kill_unheard_agent,
            "stop the API server": self._stop_api_server,
            "cut a link": self._cut_link,
            "reset a link": self._reset_link,
            "damage pieces": self._damage_pieces,
            "take the store away": self._take_store_away,
            "publish from a fenced trainer": self._publish_fenced,
        }

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as on_error:
            on_error.push_async_exit(self._stack)
            await self._start()
            on_error.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._stack.aclose()

    @contextlib.asynccontextmanager
    async def without_control_plane(self):
        """Takes the control plane away, and restarts all that serves, which then has only what it saved."""
        with contextlib.ExitStack() as outage:
            outage.enter_context(self._api_server.frozen())
            for container in self._containers["operator"]:
                outage.enter_context(container.killed())
            for name in ("agent", "engine", "gateway"):
                for container in self._containers[name]:
                    with container.killed():
                        await asyncio.sleep(0.02)
            yield

    async def _start(self):
        self._kube, session = await Kube.connect(), await self._stack.enter_async_context(open_session())
        self._stack.push_async_callback(self._kube.close)
        (self._folder / "volume/store").mkdir(parents=True)
        (self._folder / "no volume").touch()
        self._mount("volume")
        self._store = self._folder / "mount/store"
        token, stages = await self._start_operators(), self._folder / "stages"
        for_gateways, control_paths = [], {}
        for name in self.replicas:
            host = loopback_address()
            (stages / name).mkdir(parents=True)
            self._run(programs.engine, (host, 8001))
            store = f"file://{self._store}"
            self._run(programs.agent, (host, 8002), f"http://{host}:8001", stages / name, store, token)
            # The operator and the peers share one link to it, and the gateways another.
            self._links += [await self._link(host, port, (host, 8002)) for port in (AGENT_PORT, 8003)]
            for_gateways.append(self._links[-1].url)
            control_paths[f"http://{host}:8002"] = AGENT_CONTROL_PATHS
            self._spawn(record_replica(self._history, session, name, f"http://{host}:8002", token))
            await soon(partial(self._kube.get, kinds.POD, self._namespace, name), 60, 0.05)
            await self._mark_running(name, podIP=host)
        gateways = [(loopback_address(), 8000) for _ in range(2)]
        for address in gateways:
            self._run(programs.gateway, address, for_gateways, token)
            control_paths[f"http://{address[0]}:8000"] = GATEWAY_CONTROL_PATHS
        url = (await self._link("127.0.0.1", 0, *gateways)).url
        self._run(programs.trainer, self._namespace, url, self._folder / "trainer", self._history)
        self._spawn(record_syncs(self._history, KubernetesFleetApi(self._kube, self._namespace, "policy")))
        self._spawn(call_without_token(self._history, session, control_paths))
        self.fleet = await self._stack.enter_async_context(await AsyncFleet.connect(url=url))
        for pod in await self._kube.list(kinds.POD, self._namespace, labels=f"{COMPONENT_LABEL}={GATEWAY}"):
            await self._mark_running(pod["metadata"]["name"])

    async def _mark_running(self, pod, **fields):
        """Writes the pod's status in the kubelet's place."""
        status = {"metadata": {"name": pod}, "status": RUNNING | fields}
        await self._kube.apply(kinds.POD, self._namespace, status, "status")

    async def _start_operators(self):
        """Returns the token of the fleet that they make."""
        for identity in ("first", "second"):
            flags = [*self._installation.arguments, f"--identity={identity}", "--lease-seconds=6"]
            self._run(programs.operator, flags, KUBECONFIG=self._installation.kubeconfig)
        store = {"uri": f"file://{self._store}", "claimName": "weights"}
        manifest = fleet_manifest(replicas=3, weightStore=store, syncDefaults={"timeoutSeconds": 10})
        await self._kube.create(kinds.ROLLOUT_REPLICA, self._namespace, manifest)
        secret = await soon(partial(self._kube.get, kinds.SECRET, self._namespace, "policy-token"), 60, 0.05)
        return base64.b64decode(secret["data"]["token"]).decode()

    def _run(self, program, *arguments, **environment):
        kind = self._containers[program.__name__]
        log = self._folder / f"{program.__name__}-{len(kind)}.log"
        environment = self._installation.kubectl.environment | environment
        kind.append(Container(program, *arguments, environment=environment, log=log, bug=self._bug))
        self._spawn(kind[-1].run())

    def _spawn(self, coroutine):
        async def stop():
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

        task = asyncio.create_task(coroutine)
        self._stack.push_async_callback(stop)

    async def _link(self, host, port, *destinations):
        link = await Link(*destinations).listen(host, port)
        self._stack.callback(link.close)
        return link

    def _mount(self, name):
        (self._folder / "next mount").symlink_to(name)
        (self._folder / "next mount").replace(self._folder / "mount")

    async def _hold(self, name, state, random, seconds):
        with state(random.choice(self._containers[name])):
            await asyncio.sleep(seconds)

    async def _kill_unheard_agent(self, random, seconds):
        """If the agent may swap, it can prove a version that neither its volume nor the operator sees."""
        index = random.randrange(len(self.replicas))
        agent, operators_link = self._containers["agent"][index], self._links[2 * index]
        with agent.without_room():
            await asyncio.sleep(seconds / 2)
            operators_link.cut()
            await asyncio.sleep(seconds / 2)
            with agent.killed():
                operators_link.mend()

    async def _stop_api_server(self, _, seconds):
        with self._api_server.frozen():
            await asyncio.sleep(seconds)

    async def _cut_link(self, random, seconds):
        (link := random.choice(self._links)).cut()
        await asyncio.sleep(seconds)
        link.mend()

    async def _reset_link(self, random, _):
        random.choice(self._links).reset()

    async def _damage_pieces(self, _, seconds):
        """Damages what peers read from each other until a piece has been hit, which takes a sync."""
        before, self._damagers = self.damaged_pieces, self._damagers + 1
        for link in self._links:
            link.garbles = _PEER_READS
        await asyncio.sleep(seconds)
        await soon(lambda: self.damaged_pieces > before, 120, 0.05)
        self._damagers -= 1
        if not self._damagers:
            for link in self._links:
                link.garbles = None

    async def _take_store_away(self, _, seconds):
        self._mount("no volume")
        await asyncio.sleep(seconds)
        self._mount("volume")

    async def _publish_fenced(self, _, seconds):
        """A new trainer claims an epoch and dies. The old one posts a sync without looking."""
        resources = KubernetesFleetApi(self._kube, self._namespace, "policy")
        with self._containers["trainer"][0].frozen(), contextlib.suppress(FleetError, KubeError):
            epoch = await resources.claim_epoch() - 1
            await asyncio.sleep(0.2)
            taken = {each.number for each in self._history.events(Published)}
            start = min(taken) // programs.VERSIONS_OF_A_TRAINER * programs.VERSIONS_OF_A_TRAINER
            numbers = itertools.count(start + programs.VERSIONS_OF_A_TRAINER // 2)
            number = next(each for each in numbers if each not in taken)
            self._history.note(Published(number, "its trainer had been fenced"))
            save_toy(self._folder / f"volume/store/late-{number}", number)
            manifest = sync_manifest(number, f"file://{self._store}/late-{number}", epoch=epoch)
            await self._kube.create(kinds.WEIGHT_SYNC, self._namespace, manifest)
            await asyncio.sleep(seconds)

    @property
    def damaged_pieces(self):
        return sum(link.garbled for link in self._links)
