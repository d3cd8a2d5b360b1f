"""ASGI middleware that makes vLLM label every chunk of a stream.

vLLM tracks the versions of a request's tokens as they come, but tells them only at the end. If the replica
were lost before then, nobody could say which weights made the tokens that had been sent.
"""

from typing import Any

from vllm.v1.engine import output_processor

from rollout_fleet.plugin.identity import App, Message, Receive, Send


class EarlySpans:
    """Middleware is the one way to run code in vLLM's API server. This passes every request on."""

    def __init__(self, app: App) -> None:
        self._app = app
        state = getattr(output_processor, "RequestState", None)
        # With a vLLM that has moved these methods, a lost request starts again, or ends with an error.
        if hasattr(state, "_new_completion_output") and hasattr(state, "_weight_version_spans"):
            _label_every_output(state)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _label_every_output(request_state: Any) -> None:
    make_output = request_state._new_completion_output

    def make_labelled_output(self: Any, *args: Any, **kwargs: Any) -> Any:
        output = make_output(self, *args, **kwargs)
        if output.weight_versions is None:
            output.weight_versions = self._weight_version_spans()
        return output

    request_state._new_completion_output = make_labelled_output
