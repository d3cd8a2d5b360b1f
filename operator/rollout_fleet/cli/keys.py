"""The commands that print a key. As text they print nothing else, so that a shell can capture it."""

from rollout_fleet.cli.flags import Context, Name, Namespace, Output
from rollout_fleet.cli.looking import on_resources
from rollout_fleet.cli.output import Format, print_data
from rollout_fleet.client.runs.outside_run import issue_run_key


def api_key(
    name: Name, namespace: Namespace = None, context: Context = None, output: Output = Format.TEXT
) -> None:
    """Print the key that can only generate, as for an OpenAI client's api_key."""
    _print(output, name, on_resources(lambda api: api.api_key(), name, namespace, context))


def run_key(
    name: Name, namespace: Namespace = None, context: Context = None, output: Output = Format.TEXT
) -> None:
    """Print the key of a new run, for TRL, SkyRL or prime-rl. This shuts out the running trainer."""
    key, epoch = on_resources(issue_run_key, name, namespace, context)
    _print(output, name, key, epoch=epoch)


def _print(output: Format, name: str, key: str, **details: int) -> None:
    if output is Format.TEXT:
        print(key)
    else:
        print_data({"fleet": name, "key": key, **details}, output)
