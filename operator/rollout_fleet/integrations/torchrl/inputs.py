"""Reads one row of a TensorDict as token ids, from a chat history, a text or tokens."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torchrl.data.llm import History


@dataclass(frozen=True)
class Input:
    """One row's tokens, and the text or history that they were made from."""

    tokens: torch.Tensor
    """The tokens as they were given, with any padding."""
    attention_mask: torch.Tensor
    assistant_mask: torch.Tensor | None = None
    text: str | None = None
    history: Any = None

    @property
    def ids(self) -> list[int]:
        """The tokens without their padding."""
        return self.tokens[self.attention_mask].tolist()


def from_history(history: Any, tokenizer: Any, template: dict[str, Any], is_prompt: bool) -> Input:
    """Encodes a chat with TorchRL's own choice of template, so the tokens are those that its losses see."""
    if not isinstance(history, History):
        raise TypeError(
            f"With input_mode='history' the input must be a History, not a {type(history).__name__}."
        )
    options = {"tokenizer": tokenizer, "add_generation_prompt": is_prompt, **template}
    encoded = history.apply_chat_template(
        **options, tokenize=True, return_dict=True, return_assistant_tokens_mask=not is_prompt
    )
    tokens = encoded["input_ids"]
    assistant_mask = None if is_prompt else encoded["assistant_masks"].bool()
    text = history.apply_chat_template(**options, tokenize=False)
    return Input(tokens, torch.ones_like(tokens, dtype=torch.bool), assistant_mask, text, history)


def from_text(text: object, tokenizer: Any) -> Input:
    if not isinstance(text, str):
        raise TypeError(f"With input_mode='text' the input must be text, not a {type(text).__name__}.")
    tokens = torch.tensor(tokenizer(text)["input_ids"], dtype=torch.int64)
    return Input(tokens, torch.ones_like(tokens, dtype=torch.bool), text=text)


@dataclass(frozen=True)
class Padding:
    """How to find the padding of a row that has no mask."""

    id: int
    is_bos: bool
    """Whether a sequence begins with a real token of this id."""
    is_eos: bool
    """Whether a sequence ends with a real token of this id."""

    @classmethod
    def of(cls, tokenizer: Any, pad_id: int, is_prompt: bool) -> Self:
        is_bos = tokenizer("a")["input_ids"][0] == pad_id
        is_eos = not is_prompt and tokenizer.eos_token_id == pad_id
        return cls(pad_id, is_bos, is_eos)

    def attention_mask(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns a mask that is false for the padding on either side."""
        mask = torch.zeros_like(tokens, dtype=torch.bool)
        if others := (tokens != self.id).nonzero().flatten().tolist():
            first = others[0] - 1 if self.is_bos else others[0]
            last = others[-1] + 1 if self.is_eos else others[-1]
            mask[max(0, first) : last + 1] = True
        else:
            mask[-1:] = self.is_bos
        return mask


def from_tokens(tokens: object, attention_mask: Any, assistant_mask: Any, padding: Padding | None) -> Input:
    """Takes token ids with those masks that fit them. With neither a mask nor `padding`, all are real."""
    if not isinstance(tokens, torch.Tensor) or tokens.ndim != 1 or tokens.is_floating_point():
        raise TypeError(f"With input_mode='tokens' each row must be a vector of ids, not {tokens!r:.80}.")
    tokens = tokens.cpu()

    def fitting(mask: Any) -> torch.Tensor | None:
        return mask.cpu().bool() if isinstance(mask, torch.Tensor) and mask.shape == tokens.shape else None

    mask = fitting(attention_mask)
    if mask is None:
        mask = padding.attention_mask(tokens) if padding else torch.ones_like(tokens, dtype=torch.bool)
    return Input(tokens, mask, fitting(assistant_mask))
