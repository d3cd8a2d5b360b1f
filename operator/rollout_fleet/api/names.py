"""The names of the objects that belong to a fleet."""

from rollout_fleet.api.version import WeightVersion

GATEWAY_PORT = 8000
TOKEN_KEY = "token"
API_KEY_KEY = "apiKey"


def token_secret(fleet: str) -> str:
    return f"{fleet}-token"


def api_key_secret(fleet: str) -> str:
    return f"{fleet}-api-key"


def target_config_map(fleet: str) -> str:
    return f"{fleet}-target"


def replica_service(fleet: str) -> str:
    return f"{fleet}-replicas"


def gpu_claim_template(fleet: str, contents_hash: str) -> str:
    return f"{fleet}-gpus-{contents_hash}"


def gateway_deployment(fleet: str) -> str:
    return f"{fleet}-gateway"


def weight_sync(fleet: str, version: WeightVersion) -> str:
    return f"{fleet}-{version.epoch}-{version.version}"


def endpoint(fleet: str, namespace: str) -> str:
    return f"http://{fleet}.{namespace}.svc:{GATEWAY_PORT}"
