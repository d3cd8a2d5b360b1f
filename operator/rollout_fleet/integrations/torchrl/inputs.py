"""Reads one row of a TensorDict as token ids, from a chat history, a text or tokens."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torchrl.data.llm import History


@dataclass(frozen=True)
class Input:
    tokens: torch.Tensor
    """As they were given, with any padding."""
    attended: torch.Tensor
    assistant: torch.Tensor | None = None
    text: str | None = None
    history: Any = None

    @property
    def ids(self) -> list[int]:
        return self.tokens[self.attended].tolist()


def from_history(history: Any, tokenizer: Any, template: dict[str, Any], is_prompt: bool) -> Input:
    """With TorchRL's own choice of template, so that the tokens are those that its losses see."""
    if not isinstance(history, History):
        raise TypeError(
            f"With input_mode='history' the input must be a History, not a {type(history).__name__}."
        )
    options = {"tokenizer": tokenizer, "add_generation_prompt": is_prompt, **template}
    encoded = history.apply_chat_template(
        **options, tokenize=True, return_dict=True, return_assistant_tokens_mask=not is_prompt
    )
    tokens, assistant = encoded["input_ids"], None if is_prompt else encoded["assistant_masks"].bool()
    text = history.apply_chat_template(**options, tokenize=False)
    return Input(tokens, torch.ones_like(tokens, dtype=torch.bool), assistant, text, history)


def from_text(text: object, tokenizer: Any) -> Input:
    if not isinstance(text, str):
        raise TypeError(f"With input_mode='text' the input must be text, not a {type(text).__name__}.")
    tokens = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.int64)
    return Input(tokens, torch.ones_like(tokens, dtype=torch.bool), text=text)


@dataclass(frozen=True)
class Padding:
    """How to find the padding of a row that has no mask."""

    id: int
    begins: bool
    """Whether a sequence begins with this id, as its BOS."""
    ends: bool
    """Whether a sequence ends with this id, as its EOS."""

    @classmethod
    def of(cls, tokenizer: Any, pad_id: int, is_prompt: bool) -> Self:
        begins = tokenizer("a")["input_ids"][0] == pad_id
        return cls(pad_id, begins, not is_prompt and tokenizer.eos_token_id == pad_id)

    def mask(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = torch.zeros_like(tokens, dtype=torch.bool)
        if others := (tokens != self.id).nonzero().flatten().tolist():
            mask[max(0, others[0] - self.begins) : others[-1] + 1 + self.ends] = True
        else:
            mask[-1:] = self.begins
        return mask


def from_tokens(tokens: object, attended: Any, assistant: Any, padding: Padding | None) -> Input:
    """With neither a mask that fits nor `padding`, every token counts."""
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 1 or tokens.is_floating_point():
        raise TypeError(f"With input_mode='tokens' each row must be a vector of ids, not {tokens!r:.80}.")
    tokens = tokens.cpu()

    def fitting(mask: Any) -> torch.Tensor | None:
        return mask.cpu().bool() if isinstance(mask, torch.Tensor) and mask.shape == tokens.shape else None

    if (mask := fitting(attended)) is None:
        mask = padding.mask(tokens) if padding else torch.ones_like(tokens, dtype=torch.bool)
    return Input(tokens, mask, fitting(assistant))
