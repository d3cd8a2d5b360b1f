"""Finds credentials as kubectl does: a kubeconfig if there is one, else the pod's service account."""

import os
from pathlib import Path
from typing import Any

import yaml
from kubernetes.aio import config

from rollout_fleet.kube.errors import KubeError

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


async def log_in(configuration: Any, context: str | None) -> str:
    """Fills in `configuration`, and returns the namespace that the credentials default to."""
    paths = os.environ.get("KUBECONFIG") or "~/.kube/config"
    try:
        if context or _any_exists(paths):
            loader = await config.load_kube_config(paths, context, configuration, persist_config=False)
            return str(loader.current_context["context"].get("namespace") or "default")
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            return _log_in_as_pod(configuration)
    except (config.ConfigException, OSError, yaml.YAMLError) as error:
        raise KubeError(401, f"Cannot load Kubernetes credentials: {error}") from error
    except (AttributeError, KeyError, TypeError) as error:  # the library checks little of a file's shape
        raise KubeError(401, f"Cannot load Kubernetes credentials: {paths} is no kubeconfig.") from error
    raise KubeError(401, f"There is no kubeconfig at {paths}, and this is not a pod. Set KUBECONFIG.")


def _any_exists(paths: str) -> bool:
    return any(Path(path).expanduser().is_file() for path in paths.split(os.pathsep))


def _log_in_as_pod(configuration: Any) -> str:
    config.load_incluster_config(client_configuration=configuration)
    return _POD_NAMESPACE.read_text().strip()
