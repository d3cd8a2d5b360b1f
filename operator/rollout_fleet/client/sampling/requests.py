"""Builds the request for one sample, and knows which of its fields let the prompt go as token ids."""

from rollout_fleet.client.sampling.chats import TEMPLATE_FIELDS, messages_of, template_fields, tools_of
from rollout_fleet.client.sampling.parameters import Fields, Sampling
from rollout_fleet.protocol.engine import RequestDefaults
from rollout_fleet.protocol.http import CHAT_PATH, COMPLETIONS_PATH
from rollout_fleet.trajectories.trajectory import Prompt

_FOR_ANY_PROMPT = Sampling.__optional_keys__ | {
    *("model", "cache_salt", "priority", "user", "request_id", "session_id", "n", "stream", "echo"),
    *("logit_bias", "allowed_token_ids", "logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids"),
    *("skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output"),
    *("return_token_ids", "return_tokens_as_token_ids", "return_weight_versions"),
}
"""These mean the same whether the prompt is text, a chat or token ids. A field not named here may not."""
_PENALTIES_ON_SAMPLED_TOKENS = ("presence_penalty", "frequency_penalty")
"""vLLM applies these to the tokens that the request has sampled, and not to those of its prompt."""


def build_request(prompt: Prompt, fields: Fields) -> tuple[str, Fields]:
    """Returns the path and the body. A chat must be in vLLM's format already."""
    body = {name: value for name, value in fields.items() if value is not None}
    body |= {"n": 1, "stream": False, "echo": False, "return_token_ids": True}
    # The user may give the number of candidates as a chat does, or as a completion does.
    logprobs = body.pop("logprobs", 0)
    top_logprobs = body.pop("top_logprobs", 0)
    candidates = top_logprobs or (0 if isinstance(logprobs, bool) else logprobs)
    if wants_top_logprobs(fields):
        body["return_tokens_as_token_ids"] = True
    if tools_of(fields):  # some models open a call with a special token
        body.setdefault("skip_special_tokens", False)
    if messages_of(prompt):
        chat = {"messages": prompt, "logprobs": True, "top_logprobs": candidates}
        return CHAT_PATH, body | template_fields(fields) | chat
    for name in (*TEMPLATE_FIELDS - {"add_special_tokens"}, "tool_choice"):
        body.pop(name, None)
    return COMPLETIONS_PATH, body | {"prompt": prompt, "logprobs": candidates}


def wants_top_logprobs(fields: Fields) -> bool:
    """Returns whether the caller asked for more logprobs than that of each sampled token."""
    counts = (fields.get(name) for name in ("logprobs", "top_logprobs", "logprob_token_ids"))
    return any(count and count is not True for count in counts)


def fields_that_need_the_prompt(fields: Fields) -> list[str]:
    """Returns the fields that might be lost or misread if the prompt went as token ids."""
    harmless = _FOR_ANY_PROMPT | TEMPLATE_FIELDS
    if fields.get("tool_choice") in ("auto", "none"):  # the others constrain what is sampled
        harmless |= {"tool_choice"}
    return sorted(name for name, value in fields.items() if name not in harmless and value is not None)


def fields_that_bar_continuing(fields: Fields, defaults: RequestDefaults) -> list[str]:
    """Returns the fields that would act differently if a sample's first tokens became part of its prompt."""

    def is_in_effect(penalty: str) -> bool:
        return penalty in defaults.penalties if fields.get(penalty) is None else bool(fields[penalty])

    return [*fields_that_need_the_prompt(fields), *filter(is_in_effect, _PENALTIES_ON_SAMPLED_TOKENS)]
