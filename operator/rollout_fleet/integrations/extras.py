"""Says what to install when an integration's library is absent."""

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    """Raises an error that names the extra to install, unless the module can be imported."""
    if find_spec(module) is None:
        raise ModuleNotFoundError(
            f"rollout_fleet.integrations.{extra} needs {module}: pip install 'rollout-fleet[{extra}]'",
            name=module,
        )
