"""Keeps secrets out of text that others will read: logs, statuses, errors and a terminal's output."""

import os
import re
from collections.abc import Mapping

_HIDDEN = "[hidden]"
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSWORD|_KEY$|CONNECTION_STRING", re.IGNORECASE)
_SHORTEST_SECRET = 8
"""Hiding a value such as `true` would only garble the text."""
_CREDENTIALS = re.compile(
    r"(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=Basic )[\w+/=]{16,}"
    r"|(?<=run-)[0-9]+-[0-9a-f]{8}-[0-9a-f]{32}"  # a run key
    r"|(?<=\bhf_)[a-z0-9]{30,}"  # a Hugging Face token
    r"|(?<=://)[^/\s@]+(?=@)"  # the user and password of a URL
    r"|(?:(?<=token=)|(?<=signature=)|(?<=credential=)|(?<=[?&]sig=))[^&\s'\"]+",  # a signed URL
    re.IGNORECASE,
)


def hide_secrets(text: str, environment: Mapping[str, str] = os.environ) -> str:
    """Returns `text` without the environment's secrets, or anything else that looks like a credential."""
    values = [value.strip() for value in secret_variables(environment).values()]
    # The longest goes first, since a shorter one may be a part of it.
    for secret in sorted(values, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, _HIDDEN)
    return _CREDENTIALS.sub(_HIDDEN, text)


def secret_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables whose names say that they hold a secret."""
    return {name: environment[name] for name in environment if _SECRET_VARIABLE.search(name)}
