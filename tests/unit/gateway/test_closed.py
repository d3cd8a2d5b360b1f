"""Who may call what. The routes are read from the routers, so a new one is tested without being listed."""

import gzip
import logging
import re

import aiohttp
import msgspec
import pytest
from safetensors.numpy import save_file

from rollout_fleet import WeightVersion
from rollout_fleet.agent.engine.vllm.server_info import as_one_server
from rollout_fleet.agent.multinode.follower import build_follower
from rollout_fleet.agent.multinode.follower_copier import STAGE_PATH
from rollout_fleet.api.rollout_replica import GatewayAuth
from rollout_fleet.bridge.routes import MAX_ORDER_BYTES, build_bridge
from rollout_fleet.controller.specs.children import TRAINER_LABEL, build_gateway, build_network_policy
from rollout_fleet.controller.specs.settings import Settings
from rollout_fleet.controller.specs.spec_hash import spec_hash
from rollout_fleet.plugin.worker.startup_failure import StartupFailureHandler
from rollout_fleet.protocol.http import MAX_REQUEST_BYTES, bearer
from rollout_fleet.protocol.keys import derive_run_key
from rollout_fleet.protocol.replica import AGENT_PORT, DRAIN_PATH
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.folder import MAX_SMALL_BYTES
from rollout_fleet.weights.format.manifest import MANIFEST_NAME, encode_manifest
from rollout_fleet.weights.packing import no_progress, pack, unpack
from rollout_fleet.weights.store.disk import DiskFolder
from rollout_fleet.weights.store.paths import version_folder
from tests.support.contents import store_at
from tests.support.models.toy_weights import save_toy, toy_tensors
from tests.support.mutations import DEEP
from tests.support.rig import API_KEY, TOKEN
from tests.unit.controller import test_pods

PROBES = {"GET /probe/ready", "GET /probe/engine", "GET /probe/agent", "GET /metrics"}
INFERENCE = {
    *("POST /v1/completions", "POST /v1/chat/completions", "POST /inference/v1/generate"),
    *("POST /tokenize", "POST /detokenize", "GET /v1/models", "GET /version", "GET /openapi.json"),
}
READING = {
    *("GET /health", "GET /metrics", "POST /finish_session"),
    *("GET /fleet/slots", "GET /fleet/dtypes", "GET /fleet/replicas", "GET /fleet/live"),
    "POST /fleet/fit",
}
PARSE_NO_BODY = {
    *("POST /drain", "POST /tokenize", "POST /detokenize", "POST /fleet/upload/piece"),
    *("POST /start_weight_update", "POST /finish_weight_update"),
}
STRANGERS = ({}, bearer("another-fleet's-token"), {"Authorization": "Basic dG9rZW46YW5vdGhlcg=="})
MALFORMED = (b"[1]", b'{"unknown": %b}' % DEEP, b'{"\xff": "\xff"}', gzip.compress(b"{}"))


def routes_of(server):
    """A path's variables get a value that suits a hash, a number and a name alike."""
    routes = server._runner.app.router.routes()
    return {
        f"{route.method} {re.sub('{.*?}', '0' * 32, route.resource.canonical)}"
        for route in routes
        if route.method != "HEAD"
    }


async def status_of(session, server, route, headers, body=None):
    method, path = route.split()
    async with session.request(method, server.url + path, headers=headers, data=body) as response:
        return response.status


async def open_routes(server, callers=STRANGERS):
    """As another pod sees them. An agent's own pod calls from 127.0.0.1."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=("127.0.0.2", 0))) as session:
        return {
            route
            for route in routes_of(server)
            for headers in callers
            if await status_of(session, server, route, headers) != 401
        }


@pytest.fixture
async def follower(rig, replica, tmp_path):
    (stage := tmp_path / "follower").mkdir()
    return await rig.serve(build_follower(leader=replica.server.url, stage=stage, store=None, token=TOKEN))


@pytest.fixture
async def bridge(rig):
    return await rig.serve(build_bridge(lambda namespace, name: rig.operator))


async def test_agents_open_only_their_probes_and_metrics_without_the_token(replica, follower):
    assert await open_routes(replica.server) == await open_routes(follower) == PROBES
    assert {f"POST {DRAIN_PATH}", f"POST {STAGE_PATH}"} < routes_of(follower)


@pytest.mark.parametrize(
    ("auth", "expected"),
    [
        (GatewayAuth.CONTROL, INFERENCE | READING),
        (GatewayAuth.ALL, {"GET /health", "GET /fleet/live", "GET /metrics"}),
    ],
)
async def test_a_gateway_opens_no_control_route_without_the_token(rig, replica, auth, expected):
    await rig.add_gateway(auth)

    assert await open_routes(rig.gateway) == expected


async def test_the_api_key_opens_only_what_sampling_needs(rig, replica, follower, bridge):
    await rig.add_gateway(GatewayAuth.ALL)
    holder = [bearer(API_KEY)]

    assert await open_routes(rig.gateway, holder) == INFERENCE | READING
    assert await open_routes(replica.server, holder) == await open_routes(follower, holder) == PROBES
    assert await open_routes(bridge, holder) == {"GET /health"}


async def test_a_run_key_opens_vllms_routes_and_no_way_to_copy_or_upload_weights(rig, replica, bridge):
    await rig.add_gateway(GatewayAuth.ALL)
    holder = [bearer(derive_run_key(TOKEN, "1-0123abcd"))]
    vllms = {route for route in routes_of(rig.gateway) if " /fleet/" not in route}

    assert await open_routes(rig.gateway, holder) == INFERENCE | READING | vllms
    assert await open_routes(replica.server, holder) == PROBES
    assert await open_routes(bridge, holder) == {"GET /health"}


async def test_the_bridge_opens_only_its_health_without_the_token(bridge):
    assert await open_routes(bridge) == {"GET /health"} < routes_of(bridge)


@pytest.mark.parametrize(
    "path", ["/v1/completions/../../collective_rpc", "/tokenize/%2e%2e/collective_rpc", "//collective_rpc"]
)
async def test_no_spelling_of_a_path_reaches_another_route_of_the_engine(rig, replica, fleet, path):
    for server in (rig.gateway, replica.server):
        url = aiohttp.client.URL(server.url + path, encoded=True)
        async with rig.session.post(url, headers=bearer(TOKEN)) as response:
            assert response.status == 404


async def test_no_route_breaks_on_a_malformed_body(rig, replica, fleet, follower, bridge):
    broken = [
        (route, body[:20])
        for server in (rig.gateway, replica.server, follower, bridge)
        for route in sorted(routes_of(server) - PARSE_NO_BODY)
        for body in MALFORMED
        if not route.startswith("GET")
        and await status_of(rig.session, server, route, bearer(TOKEN), body) == 500
    ]

    assert broken == []


async def test_a_compressed_body_is_never_inflated(rig, replica, fleet, follower, bridge):
    headers = bearer(TOKEN) | {"Content-Encoding": "gzip"}
    bomb = gzip.compress(b" " * 2**20) * 40
    routes = [
        (rig.gateway, "POST /v1/completions"),
        (replica.server, "POST /v1/completions"),
        (follower, f"POST {STAGE_PATH}"),
        (bridge, "POST /fleets/default/policy"),
    ]

    assert [await status_of(rig.session, *route, headers, bomb) for route in routes] == [400] * 4


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_each_server_has_a_limit_on_a_body(rig, replica, follower, bridge):
    for server, route, limit in (
        (replica.server, "PUT /fleet/directive", MAX_REQUEST_BYTES),
        (follower, f"POST {STAGE_PATH}", 2**20),
        (bridge, "POST /fleets/default/policy", MAX_ORDER_BYTES),
    ):
        assert await status_of(rig.session, server, route, bearer(TOKEN), bytes(limit + 1)) == 413


@pytest.mark.parametrize("uri", ["file://{}/private", "file://{}/store/../private", "file://{}/store-2"])
async def test_an_agent_reads_no_source_outside_the_store(rig, replica, tmp_path, uri):
    save_toy(tmp_path / "private")
    save_toy(tmp_path / "store-2")
    update = rig.update(1, uri=uri.format(tmp_path))
    failure = (await replica.offer(update)).failures[update.id]

    assert re.search("outside the weight store|not a name inside", failure.message)


@pytest.mark.parametrize("field", ["files", "pieces", "side_files"])
def test_a_manifest_names_no_path_outside_its_version(tmp_path, field):
    (tmp_path / "store").mkdir()
    store, versions = store_at(tmp_path / "store"), (WeightVersion(0, 1), WeightVersion(0, 2))
    weights = toy_tensors(1) | {"large": toy_tensors(1)["model.norm.weight"].repeat(1000)}
    (save_toy(tmp_path / "in", tensors=weights) / "config.json").write_text("{}")
    pack(tmp_path / "in", store, versions[0], None, no_progress)
    weights["large"][0] += 1
    save_file(weights, tmp_path / "in/model.safetensors")
    pack(tmp_path / "in", store, versions[1], versions[0], no_progress)
    version = versions[field == "pieces"]
    folder = version_folder(store, version)
    fields = msgspec.json.decode(folder.read(MANIFEST_NAME))
    # Each path leads back to the very file, so only the name can be at fault.
    around = f"../{folder.path.name}/"
    fields[field] = {
        "files": lambda: [around + name for name in fields[field]],
        "pieces": lambda: [piece | {"file": around + piece["file"]} for piece in fields[field]],
        "side_files": lambda: {"../../planted.json": fields[field]["config.json"]},
    }[field]()
    folder.write(MANIFEST_NAME, encode_manifest(fields))

    with pytest.raises(BadWeights, match="not a name inside that folder"):
        unpack(store, version, tmp_path / "out", no_progress)
    assert not list(tmp_path.rglob("planted.json"))


@pytest.mark.parametrize("name", [MANIFEST_NAME, "model.safetensors.index.json", "adapter_config.json"])
def test_an_oversized_manifest_is_refused_unread(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(MAX_SMALL_BYTES + 1)

    with pytest.raises(BadWeights, match="larger than 100 MiB"):
        open_checkpoint(DiskFolder(tmp_path))


async def test_a_stores_error_brings_no_secret_into_a_report(rig, replica, monkeypatch):
    def open_store(_):
        raise OSError("https://user:a-password@store.test refused X-Amz-Security-Token:a-session-token")

    monkeypatch.setenv("AWS_SESSION_TOKEN", "a-session-token")
    monkeypatch.setattr("rollout_fleet.agent.staging.fetcher.open_store", open_store)
    agent_status = await replica.offer(rig.update(1))

    assert "https://[hidden]@store.test refused X-Amz-Security-Token:[hidden]" in str(agent_status)
    assert not re.search("a-password|a-session-token|the-fleet's", str(agent_status))


def test_an_engines_failure_to_start_brings_no_secret_into_its_pods_status(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_a-hub-token")
    error = OSError("The hub refused hf_a-hub-token")
    record = logging.makeLogRecord({"exc_info": (OSError, error, None)})
    StartupFailureHandler(tmp_path / "cause").emit(record)

    assert (tmp_path / "cause").read_text() == "OSError: The hub refused [hidden]"


def test_a_secret_in_a_list_of_the_engines_configuration_is_not_shown():
    assert "a-key" not in str(as_one_server({"connectors": [{"api_key": "a-key"}]}))


def test_a_new_token_replaces_the_replicas_and_the_gateways():
    fleet, settings = test_pods.fleet(), Settings("fleet:1", {})
    old, new = (
        [build_gateway(fleet, each, "key", settings), spec_hash(fleet, each)] for each in ("old", "new")
    )

    assert old[0] != new[0] and old[1] != new[1]


def test_only_the_agents_port_is_open_to_pods_that_are_not_the_fleets_own():
    spec = build_network_policy(test_pods.fleet()).manifest["spec"]
    labels = test_pods.pod()["metadata"]["labels"]
    anyone, trusted = spec["ingress"]

    assert (spec["podSelector"], spec["policyTypes"]) == ({"matchLabels": labels}, ["Ingress"])
    assert anyone == {"ports": [{"protocol": "TCP", "port": AGENT_PORT}]}
    assert trusted == {
        "from": [{"podSelector": {"matchLabels": each}} for each in (labels, {TRAINER_LABEL: "policy"})]
    }
