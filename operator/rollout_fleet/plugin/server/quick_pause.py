"""ASGI middleware that takes a fixed sleep out of vLLM's pause.

After pausing, vLLM waits 20 ms so that replies which are on their way arrive before its own answer. The
agent does not rely on that order, and the wait would be over a third of a swap in place.
"""

from rollout_fleet.plugin.server.identity import App, Message, Receive, Send, reply

_FREEZE = ("/pause", b"mode=keep&clear_cache=false")


class QuickPause:
    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if (scope.get("path"), scope.get("query_string")) == _FREEZE:
            core = getattr(scope["app"].state.engine_client, "engine_core", None)
            # A vLLM that has moved this method still pauses, through its own route.
            if pause := getattr(core, "pause_generation_async", None):
                await pause(mode="keep", clear_cache=False)
                await reply(send, 200, b"{}")
                return
        await self._app(scope, receive, send)
