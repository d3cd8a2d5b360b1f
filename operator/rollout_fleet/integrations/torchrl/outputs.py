"""Puts what the fleet gave into the classes that TorchRL's environments and losses read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, lazy_stack
from torch.nn.functional import pad
from torchrl.data.llm import History
from torchrl.modules.llm.policies.common import ChatHistory, LogProbs, Masks, Text, Tokens

from rollout_fleet.integrations.torchrl.inputs import Input
from rollout_fleet.trajectories.trajectory import Trajectory


class Widths(NamedTuple):
    """What a batch is padded to: prompts on the left, and responses on the right."""

    prompt: int
    response: int
    pad_id: int


def generated(given: Input, sample: Trajectory, tokenizer: Any, widths: Widths | None) -> Any:
    start, count = len(sample.token_ids) - len(sample.sampled_ids), len(sample.sampled_ids)
    margins = (widths.prompt - start, widths.response - count) if widths else (0, 0)
    cut, is_padded = margins[0] + start, widths is not None

    def whole(values: Sequence[float], dtype: torch.dtype, padding: float = 0) -> torch.Tensor:
        return pad(torch.tensor(values, dtype=dtype), margins, value=padding)

    tokens = whole(sample.token_ids, torch.int64, widths.pad_id if widths else 0)
    logprobs = whole(sample.logprobs, torch.float32)
    versions = [each.version if each else -1 for each in sample.versions]
    row = TensorDict(
        tokens=Tokens(prompt=tokens[:cut], response=tokens[cut:], full=tokens, padded=is_padded),
        log_probs=LogProbs(response=logprobs[cut:], full=logprobs, padded=is_padded),
        masks=Masks(
            all_attention_mask=whole([True] * (start + count), torch.bool),
            all_assistant_mask=whole(sample.loss_mask, torch.bool),
            padded=is_padded,
        ),
        weight_versions={"full": whole(versions, torch.int64, -1)},
    )
    if given.text is not None:
        response = tokenizer.decode(sample.sampled_ids, skip_special_tokens=False)
        row["text"] = Text(prompt=given.text, response=response, full=given.text + response)
    if given.history is not None:
        # Without the end-of-turn token, which the chat template writes again.
        answer = History(role="assistant", content=sample.text)
        full = lazy_stack([*given.history.unbind(0), answer])
        row["history"] = ChatHistory(prompt=given.history, response=lazy_stack([answer]), full=full)
    return row


def scored(given: Input, scores: Sequence[float], widths: Widths | None) -> Any:
    """Each logprob stands where its token stood in the input."""
    margins, is_padded = (widths.prompt - len(given.tokens) if widths else 0, 0), widths is not None
    logprobs = torch.zeros(len(given.tokens), dtype=torch.float32)
    logprobs[given.attended] = torch.tensor(scores, dtype=torch.float32)
    row = TensorDict(
        tokens=Tokens(
            full=pad(given.tokens, margins, value=widths.pad_id if widths else 0), padded=is_padded
        ),
        log_probs=LogProbs(full=pad(logprobs, margins), padded=is_padded),
        masks=Masks(
            all_attention_mask=pad(given.attended, margins),
            all_assistant_mask=None if given.assistant is None else pad(given.assistant, margins),
            padded=is_padded,
        ),
    )
    if given.text is not None:
        row["text"] = Text(full=given.text)
    if given.history is not None:
        row["history"] = ChatHistory(full=given.history)
    return row
