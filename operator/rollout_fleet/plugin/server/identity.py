"""Gives each engine process an identity, and refuses every call that does not name it.

A restarted engine comes back on the same port with the base model's weights. Every call from the agent names
the process that it was proven against, so the new process refuses it, however late the agent notices.
"""

import os
import uuid

from rollout_fleet.plugin.server.asgi import App, Receive, Scope, Send, reply
from rollout_fleet.protocol.engine import EXIT_PATH, IDENTITY_HEADER, IDENTITY_PATH, WRONG_ENGINE


class EngineIdentity:
    def __init__(self, app: App) -> None:
        self._app = app
        self._identity = uuid.uuid4().hex.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif scope["path"] == IDENTITY_PATH:
            await reply(send, 200, self._identity)
        elif (IDENTITY_HEADER.encode(), self._identity) not in scope["headers"]:
            await reply(send, WRONG_ENGINE, b"This engine takes calls only from its agent.")
        elif scope["path"] == EXIT_PATH:
            # A clean shutdown would wait for workers that may be stuck. They end with the container.
            os._exit(1)
        else:
            await self._app(scope, receive, send)
