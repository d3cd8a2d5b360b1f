"""`FleetWrapper`: stands where TorchRL's `vLLMWrapper` would, and sends the work to a fleet."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from tensordict import lazy_stack
from torchrl.modules.llm.policies.common import LLMWrapperBase

from rollout_fleet.client.blocking import Fleet
from rollout_fleet.client.loop_thread import run_blocking
from rollout_fleet.integrations.torchrl import inputs, outputs
from rollout_fleet.integrations.torchrl.inputs import Input, Padding
from rollout_fleet.integrations.torchrl.outputs import Widths
from rollout_fleet.integrations.torchrl.settings import to_sampling

_ALSO_WRITES = {"history": ["text", "history"], "text": ["text"], "tokens": []}


class FleetWrapper(LLMWrapperBase):  # type: ignore[misc]
    """Generates from `(input_mode, "prompt")`, or with `generate=False` scores `(input_mode, "full")`."""

    def __init__(
        self,
        fleet: Fleet,
        *,
        tokenizer: Any = None,
        input_mode: str = "history",
        input_key: str | tuple[str, ...] | None = None,
        generate: bool = True,
        generate_kwargs: Mapping[str, Any] | None = None,
        num_samples: int | None = None,
        pad_output: bool = False,
        inplace: bool | None = None,
        chat_template: str | None = None,
        chat_template_name: str | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(fleet, Fleet):
            raise TypeError(f"Give a Fleet, as from Fleet.connect(), not a {type(fleet).__name__}.")
        if input_mode not in _ALSO_WRITES:
            raise ValueError(f"input_mode must be 'history', 'text' or 'tokens', but it is {input_mode!r}.")
        if isinstance(tokenizer, str) or (tokenizer is None and (input_mode != "tokens" or pad_output)):
            raise ValueError("Give the model's tokenizer, as an object. Only unpadded tokens need none.")
        self._sampling, samples = to_sampling(generate_kwargs or {}, num_samples)
        self.num_samples = samples if generate else None
        if inplace and self.num_samples:
            raise ValueError("Several samples do not fit into the input, so inplace must be False or None.")
        self._template = {"chat_template": chat_template, "chat_template_name": chat_template_name}
        self._arguments = {
            "fleet": fleet,
            "tokenizer": tokenizer,
            "input_mode": input_mode,
            "input_key": input_key,
            "generate": generate,
            "generate_kwargs": generate_kwargs,
            "num_samples": num_samples,
            "pad_output": pad_output,
            "inplace": inplace,
            **self._template,
        }
        self._calls = 0
        self.model, self.tokenizer = fleet, tokenizer
        self.input_mode, self.generate, self.pad_output = input_mode, generate, pad_output
        has_padded_input = pad_output and input_mode == "tokens"
        self._padding = Padding.of(tokenizer, self._pad_id or 0, generate) if has_padded_input else None
        self.inplace = not self.num_samples if inplace is None else inplace
        self.text_key, self.tokens_key, self.masks_key, self.log_probs_key = (
            "text",
            "tokens",
            "masks",
            "log_probs",
        )
        self.input_key = input_key or (input_mode, "prompt" if generate else "full")
        self.in_keys = [self.input_key]
        self.out_keys = [
            "tokens",
            "masks",
            "log_probs",
            *_ALSO_WRITES[input_mode],
            *["weight_versions"] * generate,
        ]
        self._min_batch_size = self._max_batch_size = None  # the engines batch by themselves

    def get_new_version(self, **changes: Any) -> Self:
        """The same, but for these arguments. `generate=False` gives one that scores."""
        return type(self)(**self._arguments | changes)

    def forward(self, tensordict: Any, *, tensordict_out: Any = None, logits_only: bool = False) -> Any:
        if logits_only:
            raise NotImplementedError("A fleet returns no logits. Give the loss a TransformersWrapper.")
        if not tensordict.numel() or 0 in tensordict.batch_size:
            raise ValueError("The batch has no rows.")
        given = [self._read(row) for row in _flatten(tensordict)]
        rows = self._generate(given) if self.generate else self._score(given)
        result = _stack(rows, [*tensordict.batch_size, *filter(None, [self.num_samples])])
        if tensordict.device is not None:
            result = result.to(tensordict.device)
        target = tensordict if tensordict_out is None and self.inplace else tensordict_out
        if target is None:
            return result
        for key in self.out_keys:
            target.exclude(key, inplace=True).set(key, result.get(key))
        return target

    def _read(self, row: Any) -> Input:
        if row.get(self.input_key, None) is None or (value := row[self.input_key]) is None:
            raise KeyError(f"The input has no {self.input_key!r}. Its keys are {list(row.keys(True, True))}.")
        if self.input_mode == "history":
            return inputs.from_history(value, self.tokenizer, self._template, self.generate)
        if self.input_mode == "text":
            return inputs.from_text(value, self.tokenizer)
        masks = (row.get(("masks", name), None) for name in ("all_attention_mask", "all_assistant_mask"))
        return inputs.from_tokens(value, next(masks), next(masks), self._padding)

    def _generate(self, given: list[Input]) -> list[Any]:
        """With a seed, each sample of each call has one of its own, so repeated prompts differ."""
        prompts, sampling = [each.ids for each in given for _ in range(self.num_samples or 1)], self._sampling
        self._calls += 1
        fleet = self.model._inner
        samples = run_blocking(
            fleet._sample(partial(fleet._sampler.sample_each, prompts, self._calls, sampling))
        )
        widths = self._widths(max(map(len, prompts)), max(len(each.sampled_ids) for each in samples))
        return [
            outputs.generated(given[place // (self.num_samples or 1)], sample, self.tokenizer, widths)
            for place, sample in enumerate(samples)
        ]

    def _score(self, given: list[Input]) -> list[Any]:
        fleet = self.model._inner
        scores = run_blocking(fleet._sample(partial(fleet._sampler.score, [each.ids for each in given])))
        widths = self._widths(max(len(each.tokens) for each in given), 0)
        return [outputs.scored(*each, widths) for each in zip(given, scores, strict=True)]

    @property
    def _pad_id(self) -> int | None:
        ids = (getattr(self.tokenizer, name, None) for name in ("pad_token_id", "eos_token_id"))
        return next((each for each in ids if each is not None), None)

    def _widths(self, prompt: int, response: int) -> Widths | None:
        return Widths(prompt, response, self._pad_id or 0) if self.pad_output else None


def _flatten(tensordict: Any) -> list[Any]:
    return (
        [row for part in tensordict.unbind(0) for row in _flatten(part)] if tensordict.ndim else [tensordict]
    )


def _stack(rows: list[Any], shape: list[int]) -> Any:
    """Lazily, so that rows may differ in length."""
    if not shape:
        return rows[0]
    step = len(rows) // shape[0]
    return lazy_stack([_stack(rows[start : start + step], shape[1:]) for start in range(0, len(rows), step)])
