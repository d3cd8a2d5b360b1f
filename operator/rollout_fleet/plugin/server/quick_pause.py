"""Takes a fixed sleep out of vLLM's pause.

After pausing, vLLM waits 20 ms so that replies which are on their way arrive before its own answer. The
agent does not rely on that order, and the wait would be over a third of a swap in place.
"""

from rollout_fleet.plugin.server.asgi import App, Receive, Scope, Send, engine_core, reply

_AGENTS_QUERY = b"mode=keep&clear_cache=false"
"""The query that `VllmEngine.pause` sends."""


class QuickPause:
    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") == "/pause" and scope["query_string"] == _AGENTS_QUERY:
            await engine_core(scope).pause_generation_async(mode="keep", clear_cache=False)
            await reply(send, 200, b"{}")
        else:
            await self._app(scope, receive, send)
