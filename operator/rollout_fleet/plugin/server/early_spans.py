"""ASGI middleware that makes vLLM label every chunk of a stream.

vLLM tracks the versions of a request's tokens as they come, but tells them only at the end. If the replica
were lost before then, nobody could say which weights made the tokens that had been sent.
"""

from collections.abc import AsyncIterator
from typing import Any

from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.v1.engine import output_processor

from rollout_fleet.plugin.server.identity import App, Message, Receive, Send


class EarlySpans:
    """Middleware is the one way to run code in vLLM's API server. This passes every request on."""

    def __init__(self, app: App) -> None:
        self._app = app
        state = getattr(output_processor, "RequestState", None)
        # With a vLLM that has moved these methods, a lost request starts again, or ends with an error.
        if hasattr(state, "_new_completion_output") and hasattr(state, "_weight_version_spans"):
            _label_every_output(state)
        if hasattr(OpenAIServingChat, "chat_completion_stream_generator_raw"):
            _label_every_chat_chunk(OpenAIServingChat)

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


def _label_every_chat_chunk(serving: Any) -> None:
    """Unlike the other routes, chat passes an output's spans on only with its last chunk."""
    make_chunks = serving.chat_completion_stream_generator_raw

    async def make_labelled_chunks(
        self: Any, request: Any, results: Any, *args: Any, **kwargs: Any
    ) -> AsyncIterator[Any]:
        spans: dict[int, Any] = {}

        async def noted() -> AsyncIterator[Any]:
            async for result in results:
                spans.update((output.index, output.weight_versions) for output in result.outputs)
                yield result

        # A parser holds text back and splits it, so its answers are left as ones that cannot be continued.
        labels = request.return_weight_versions and getattr(self, "parser_cls", True) is None
        async for chunk in make_chunks(self, request, noted() if labels else results, *args, **kwargs):
            for choice in getattr(chunk, "choices", ()):
                if labels and choice.delta.role is None:
                    choice.weight_versions = spans.get(choice.index)
            yield chunk

    serving.chat_completion_stream_generator_raw = make_labelled_chunks
