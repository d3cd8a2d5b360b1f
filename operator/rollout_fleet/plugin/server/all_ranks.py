"""ASGI middleware that makes `/collective_rpc` answer for every rank.

Under data parallelism vLLM calls all its engines, but passes on only the first one's results.
"""

import msgspec

from rollout_fleet.plugin.server.identity import App, Message, Receive, Send, reply


class _Call(msgspec.Struct):
    method: str
    args: tuple[str, ...] = ()


class AllRanks:
    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        core = (
            scope["app"].state.engine_client.engine_core if scope.get("path") == "/collective_rpc" else None
        )
        # With a vLLM that has moved these, the agent misses some ranks' answers, and serves nothing.
        if len(getattr(core, "core_engines", ())) < 2 or not hasattr(core, "call_utility_all_async"):
            await self._app(scope, receive, send)
            return
        assert core
        body, has_more = bytearray(), True
        while has_more:
            message = await receive()
            body += message.get("body", b"")
            has_more = message.get("more_body", False)
        call = msgspec.json.decode(body, type=_Call)
        engines = await core.call_utility_all_async("collective_rpc", call.method, None, call.args, {})
        await reply(send, 200, msgspec.json.encode({"results": [rank for each in engines for rank in each]}))
