"""ASGI middleware that runs every request for the policy under the fleet's one adapter.

vLLM binds a request to an adapter when it admits it, while a version's label is the whole engine's. With one
adapter, whose contents change only in a swap, the two always agree, and no old adapter is left to unload.
"""

from dataclasses import replace
from typing import Any

from vllm.lora.request import LoRARequest

from rollout_fleet.plugin.server.identity import App, Message, Receive, Send
from rollout_fleet.tensors.adapters import ADAPTER_ID, NO_ADAPTER_SALT

# No such folder exists, so a vLLM that looked there would fail, and not serve the base model.
REQUEST = LoRARequest("rollout-fleet", ADAPTER_ID, "/rollout-fleet/no-folder")


class AdaptedRequests:
    def __init__(self, app: App) -> None:
        self._app = app
        self._is_bound = False

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._is_bound:
            _bind(scope["app"].state.engine_client.engine_core)  # if this raises, so does every call
            self._is_bound = True
        await self._app(scope, receive, send)


def _bind(core: Any) -> None:
    add_request = core.add_request_async

    async def add_adapted_request(request: Any) -> None:
        if not (request.cache_salt or "").startswith(NO_ADAPTER_SALT):
            request.lora_request = REQUEST
            # An adapter may change the vision tower, and vLLM caches the tower's outputs by this identifier.
            request.mm_features = request.mm_features and [
                replace(media, identifier=f"{REQUEST.lora_name}:{media.identifier}")
                for media in request.mm_features
            ]
        await add_request(request)

    core.add_request_async = add_adapted_request
