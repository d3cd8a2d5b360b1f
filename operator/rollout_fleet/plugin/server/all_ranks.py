"""Makes `/collective_rpc` answer for every rank.

Under data parallelism vLLM calls all its engine cores, but passes on only the first one's results.
"""

import msgspec

from rollout_fleet.plugin.server.asgi import App, Receive, Scope, Send, engine_core, read_body, reply


class _Call(msgspec.Struct):
    method: str
    args: tuple[str, ...] = ()


class AllRanks:
    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") != "/collective_rpc" or len(engine_core(scope).core_engines) == 1:
            await self._app(scope, receive, send)
            return

        call = msgspec.json.decode(await read_body(receive), type=_Call)
        call_all_cores = engine_core(scope).call_utility_all_async
        results_by_core = await call_all_cores("collective_rpc", call.method, None, call.args, {})
        results = [result for of_one_core in results_by_core for result in of_one_core]
        await reply(send, 200, msgspec.json.encode({"results": results}))
