"""Makes vLLM label every chunk of a stream with the weight versions of the tokens so far.

vLLM tracks those versions as the tokens come, but tells them only at the end. If the replica were lost before
then, nobody could say which weights made the tokens that had been sent, and no replica could go on from them.
"""

from collections.abc import AsyncIterator
from typing import Any

from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.v1.engine.output_processor import RequestState

from rollout_fleet.plugin.server.asgi import App, Receive, Scope, Send

# These are looked up on import, so that a vLLM which has moved one fails to start.
_make_output = RequestState._new_completion_output
_spans_so_far = RequestState._weight_version_spans
_make_chat_chunks = OpenAIServingChat.chat_completion_stream_generator_raw


class EarlySpans:
    """Patches vLLM when it is made, and passes every request on untouched."""

    def __init__(self, app: App) -> None:
        self._app = app
        RequestState._new_completion_output = _make_labelled_output
        OpenAIServingChat.chat_completion_stream_generator_raw = _make_labelled_chat_chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _make_labelled_output(state: Any, *args: Any, **kwargs: Any) -> Any:
    output = _make_output(state, *args, **kwargs)
    if output.weight_versions is None:
        output.weight_versions = _spans_so_far(state)
    return output


async def _make_labelled_chat_chunks(
    serving: Any, request: Any, results: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    """Copies each output's spans to its chunk. Chat, unlike the other routes, does so only for the last."""
    spans_by_choice: dict[int, Any] = {}

    async def results_with_spans_noted() -> AsyncIterator[Any]:
        async for result in results:
            spans_by_choice.update((output.index, output.weight_versions) for output in result.outputs)
            yield result

    # A parser holds text back and splits it, so its answers stay unlabelled and are never continued.
    is_labelled = request.return_weight_versions and serving.parser_cls is None
    source = results_with_spans_noted() if is_labelled else results
    async for chunk in _make_chat_chunks(serving, request, source, *args, **kwargs):
        for choice in getattr(chunk, "choices", ()):  # an error has none
            if is_labelled and choice.delta.role is None:
                choice.weight_versions = spans_by_choice.get(choice.index)
        yield chunk
