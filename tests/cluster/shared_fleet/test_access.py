"""A fleet is closed by default."""

import urllib.request

import pytest

from tests.cluster.http_load import post
from tests.cluster.tiny_fleet import PROMPT


def test_from_outside_a_pod_the_engine_is_unreachable_and_the_agent_wants_a_key(fleet, kubectl):
    address = kubectl.get("pod", "tiny-0")["status"]["podIP"]

    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(f"http://{address}:8001/fleet/identity", timeout=5)
    with pytest.raises(OSError, match="401"):
        urllib.request.urlopen(f"http://{address}:8080/drain", data=b"", timeout=5)


def test_a_container_in_the_pod_cannot_drain_the_replica_without_the_hooks_key(fleet, kubectl):
    drain = "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/drain', b'')"
    result = kubectl("exec", "tiny-0", "-c", "engine", "--", "python3", "-c", drain, check=False)

    assert "401" in result.stderr


def test_generating_takes_the_api_key_and_that_key_changes_nothing(fleet, api_key):
    body = {"prompt": PROMPT, "max_tokens": 1}

    with pytest.raises(OSError, match="401"):
        post(f"{fleet.url}/v1/completions", body)
    assert post(f"{fleet.url}/v1/completions", body, api_key).status == 200
    assert urllib.request.urlopen(f"{fleet.url}/health", timeout=5).status == 200
    with pytest.raises(OSError, match=r"40[13]"):
        post(f"{fleet.url}/reset_prefix_cache", {}, api_key)
