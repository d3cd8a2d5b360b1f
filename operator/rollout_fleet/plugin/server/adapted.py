"""Runs every request for the policy under the fleet's one LoRA adapter.

vLLM binds a request to an adapter when it admits it, while a version's label is the whole engine's. With one
adapter, whose contents change only in a swap, the two always agree, and no old adapter is left to unload.
"""

from dataclasses import replace
from typing import Any

from vllm.lora.request import LoRARequest

from rollout_fleet.plugin.server.asgi import App, Receive, Scope, Send, engine_core
from rollout_fleet.tensors.adapters import ADAPTER_ID, NO_ADAPTER_SALT

# No such folder exists, so a vLLM that looked there would fail, and not serve the base model in silence.
LORA_REQUEST = LoRARequest("rollout-fleet", ADAPTER_ID, "/rollout-fleet/no-folder")


class AdaptedRequests:
    """Patches the engine client at the first request, since it does not exist before."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._is_patched = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self._is_patched:
            _adapt_all_requests(engine_core(scope))  # if this raises, so does every later request
            self._is_patched = True
        await self._app(scope, receive, send)


def _adapt_all_requests(core: Any) -> None:
    add_request = core.add_request_async

    async def add_adapted_request(request: Any) -> None:
        is_for_base_model = (request.cache_salt or "").startswith(NO_ADAPTER_SALT)
        if not is_for_base_model:
            request.lora_request = LORA_REQUEST
            if request.mm_features:
                request.mm_features = [_under_adapter(media) for media in request.mm_features]
        await add_request(request)

    core.add_request_async = add_adapted_request


def _under_adapter(media: Any) -> Any:
    """An adapter may change the vision tower, and vLLM caches the tower's outputs by this identifier."""
    return replace(media, identifier=f"{LORA_REQUEST.lora_name}:{media.identifier}")
