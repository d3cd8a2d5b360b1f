"""Puts what the fleet gave into the classes that TorchRL's environments and losses read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, lazy_stack
from torch.nn.functional import pad
from torchrl.data.llm import History
from torchrl.modules.llm.policies.common import ChatHistory, LogProbs, Masks, Text, Tokens

from rollout_fleet.integrations.torchrl.inputs import Input
from rollout_fleet.trajectories.trajectory import NOT_SAMPLED, Trajectory, version_numbers


class Widths(NamedTuple):
    """What a batch is padded to: prompts on the left, and responses on the right."""

    prompt: int
    response: int
    pad_id: int


def generated(given: Input, sample: Trajectory, tokenizer: Any, widths: Widths | None) -> Any:
    """Returns the output row for a prompt and its sample."""
    response_length = len(sample.sampled_ids)
    prompt_length = len(sample.token_ids) - response_length
    is_padded = widths is not None
    widths = widths or Widths(prompt_length, response_length, pad_id=0)
    margins = (widths.prompt - prompt_length, widths.response - response_length)

    def padded(values: Sequence[float], dtype: torch.dtype, padding: float = 0) -> torch.Tensor:
        return pad(torch.tensor(values, dtype=dtype), margins, value=padding)

    tokens = padded(sample.token_ids, torch.int64, widths.pad_id)
    logprobs = padded(sample.logprobs, torch.float32)
    start = widths.prompt
    row = TensorDict(
        tokens=Tokens(prompt=tokens[:start], response=tokens[start:], full=tokens, padded=is_padded),
        log_probs=LogProbs(response=logprobs[start:], full=logprobs, padded=is_padded),
        masks=Masks(
            all_attention_mask=padded([True] * len(sample.token_ids), torch.bool),
            all_assistant_mask=padded(sample.loss_mask, torch.bool),
            padded=is_padded,
        ),
        weight_versions={"full": padded(version_numbers(sample), torch.int64, NOT_SAMPLED)},
    )
    if given.text is not None:
        response = tokenizer.decode(sample.sampled_ids, skip_special_tokens=False)
        row["text"] = Text(prompt=given.text, response=response, full=given.text + response)
    if given.history is not None:
        # The content lacks the end-of-turn token, which the chat template writes again.
        answer = History(role="assistant", content=sample.text)
        full = lazy_stack([*given.history.unbind(0), answer])
        row["history"] = ChatHistory(prompt=given.history, response=lazy_stack([answer]), full=full)
    return row


def scored(given: Input, scores: Sequence[float], widths: Widths | None) -> Any:
    """Returns the output row for a scored sequence. Each logprob stands where its token did in the input."""
    is_padded = widths is not None
    widths = widths or Widths(len(given.tokens), response=0, pad_id=0)
    margins = (widths.prompt - len(given.tokens), 0)
    logprobs = torch.zeros(len(given.tokens), dtype=torch.float32)
    logprobs[given.attention_mask] = torch.tensor(scores, dtype=torch.float32)
    row = TensorDict(
        tokens=Tokens(full=pad(given.tokens, margins, value=widths.pad_id), padded=is_padded),
        log_probs=LogProbs(full=pad(logprobs, margins), padded=is_padded),
        masks=Masks(
            all_attention_mask=pad(given.attention_mask, margins),
            all_assistant_mask=None if given.assistant_mask is None else pad(given.assistant_mask, margins),
            padded=is_padded,
        ),
    )
    if given.text is not None:
        row["text"] = Text(full=given.text)
    if given.history is not None:
        row["history"] = ChatHistory(full=given.history)
    return row
