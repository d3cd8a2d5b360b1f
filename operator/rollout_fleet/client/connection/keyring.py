"""Finds the key that a gateway asks for, with as few rights as will do."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Collection

from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import FleetError, Unavailable
from rollout_fleet.protocol import http, keys
from rollout_fleet.protocol.hybrid import URL_VARIABLE

KeyIds = Collection[str] | None
"""The ids of the keys that a gateway takes for a route, or None if it has not named any."""


class Keyring:
    """Holds the keys for one gateway. Only a key that the caller gave is sent unasked.

    Any other is looked up when the gateway refuses a call, and is sent only if that refusal names it. So no
    key goes to another fleet, and sampling falls back on the token only if the API key will not do.
    """

    def __init__(self, url: str, given: str | None, api: FleetApi | None) -> None:
        self._url = url
        self._api = api
        self._sampling_key = self._control_key = given.strip() if given else None
        self._found: list[str] = []
        self._finding = asyncio.Lock()

    def key_for(self, path: str) -> str | None:
        return self._sampling_key if path in keys.SAMPLING_PATHS else self._control_key

    async def replace(self, refused: str | None, path: str, accepted: KeyIds) -> bool:
        """Looks for a key to replace the refused one, and returns whether there is now another to try."""
        async with self._finding:
            if self.key_for(path) == refused and (key := await self._find(path, refused, accepted)):
                if path in keys.SAMPLING_PATHS:
                    self._sampling_key = key
                else:
                    self._control_key = key
        return self.key_for(path) != refused

    async def _find(self, path: str, refused: str | None, accepted: KeyIds) -> str | None:
        """Returns a key that the gateway takes, if there is one. Raises if no Secret can be read at all."""

        def fits(key: str) -> bool:
            return key != refused and (accepted is None or keys.key_id(key) in accepted)

        for key in [*self._from_environment(accepted), *self._found]:
            if fits(key):
                return key
        secrets = self._secrets_for(path)
        denials = []
        for read in secrets:
            try:
                key = await read()
            except Unavailable:
                raise
            except FleetError as denial:
                denials.append(denial)
                continue
            if fits(key):
                self._found.append(key)
                return key
        if denials and len(denials) == len(secrets):
            raise FleetError(
                f"{path} needs a key, and the fleet's cannot be read: {denials[0]} "
                f"Or else give the key as token= or in {http.TOKEN_VARIABLE}."
            ) from denials[0]
        return None

    def _from_environment(self, accepted: KeyIds) -> list[str]:
        """Returns the environment's key if it may be meant for this gateway.

        That key goes only to ROLLOUT_FLEET_URL or, if that is not set, to a gateway that names it.
        """
        key = os.environ.get(http.TOKEN_VARIABLE, "").strip()
        key_url = os.environ.get(URL_VARIABLE, "").strip()
        is_meant = key_url.rstrip("/") == self._url if key_url else accepted is not None
        return [key] if key and is_meant else []

    def _secrets_for(self, path: str) -> list[Callable[[], Awaitable[str]]]:
        """Returns the calls that read the keys which open `path`, with the weakest key first."""
        if self._api is None:
            return []
        if path in keys.SAMPLING_PATHS:
            return [self._api.api_key, self._api.token]
        return [self._api.token]
