"""The Ray example and the TorchRL policy, against real vLLM, with logprobs held against transformers."""

import re
import runpy

import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.collectors.llm import LLMCollector
from torchrl.data.llm import History
from torchrl.envs.llm import ChatEnv
from torchrl.modules.llm import TransformersWrapper
from torchrl.modules.llm.policies.common import ChatHistory, Text, Tokens
from transformers import AutoTokenizer

from rollout_fleet.integrations.torchrl import FleetWrapper
from tests.support.models.tiny_llama import TOLERANCE, build_model
from tests.support.processes import ROOT

QUESTIONS = ["Hi", "What is 2 + 2?"]
SETTINGS = {"max_new_tokens": 6, "ignore_eos": True, "seed": 0}


@pytest.fixture(scope="module")
def tokenizer(vllm):
    return AutoTokenizer.from_pretrained(vllm.model, pad_token="<s>")


def build_input(mode, tokenizer):
    def prompt(question):
        if mode == "history":
            return ChatHistory(prompt=History.from_chats([{"role": "user", "content": question}]))
        return (
            Text(prompt=question)
            if mode == "text"
            else Tokens(prompt=torch.tensor(tokenizer.encode(question)))
        )

    return lazy_stack([TensorDict({mode: prompt(question)}) for question in QUESTIONS])


def true_logprobs(tokens):
    with torch.no_grad():
        return build_model(0)(tokens[None]).logits[0, :-1].log_softmax(-1).gather(-1, tokens[1:, None])[:, 0]


def assert_true_logprobs(row, mask):
    attended = row["masks"].all_attention_mask
    tokens, given = row["tokens"].full[attended], row["log_probs"].full[attended]
    assert (true_logprobs(tokens) - given[1:])[mask[attended][1:]].abs().max() < TOLERANCE


@pytest.mark.parametrize("pad_output", [False, True])
@pytest.mark.parametrize("mode", ["text", "history", "tokens"])
async def test_it_generates_and_scores(with_real_fleet, tokenizer, mode, pad_output):
    def generate_and_score(fleet):
        policy = FleetWrapper(
            fleet, tokenizer=tokenizer, input_mode=mode, pad_output=pad_output, generate_kwargs=SETTINGS
        )
        generated = policy(build_input(mode, tokenizer))
        return generated, policy.get_new_version(generate=False, inplace=False)(generated)

    generated, scored = await with_real_fleet(generate_and_score)

    for question, row in zip(QUESTIONS, generated.unbind(0), strict=True):
        sampled = row["masks"].all_assistant_mask
        assert question in tokenizer.decode(row["tokens"].prompt)
        assert row["tokens"].full[sampled].tolist() == row["tokens"].response.tolist()
        assert row["weight_versions", "full"].tolist() == [-1] * (len(sampled) - 6) + [0] * 6
        assert_true_logprobs(row, sampled)
        if mode != "history":
            expected = tokenizer.encode(question) + row["tokens"].response.tolist()
            assert row["tokens"].full[row["masks"].all_attention_mask].tolist() == expected
    for row in scored.unbind(0):
        assert_true_logprobs(row, row["masks"].all_attention_mask)
    assert (len({len(row["tokens"].full) for row in generated.unbind(0)}) == 1) == pad_output


@pytest.mark.parametrize(
    ("special", "pad_output", "given", "real"),
    [
        ("bos", False, "_ab", slice(0, 3)),
        ("bos", True, "___ab_", slice(2, 5)),
        ("eos", False, "ab_", slice(0, 3)),
        ("eos", True, "_ab___", slice(1, 4)),
        (None, True, "__a_b__", slice(2, 5)),
    ],
)
async def test_a_real_token_with_the_pad_id_is_scored(with_real_fleet, special, pad_output, given, real):
    tokens = torch.tensor([ord(letter) for letter in given])

    class Tokenizer:
        pad_token_id = ord("_")
        eos_token_id = pad_token_id if special == "eos" else 0

        def __call__(self, text):
            return {"input_ids": [*map(ord, "_" * (special == "bos") + text)]}

    options = {"tokenizer": Tokenizer(), "input_mode": "tokens", "generate": False, "pad_output": pad_output}
    data = lazy_stack([TensorDict(tokens=Tokens(full=tokens))])
    (row,) = await with_real_fleet(lambda fleet: FleetWrapper(fleet, **options)(data))

    expected = torch.zeros(len(tokens))
    expected[real][1:] = true_logprobs(tokens[real])
    assert (row["log_probs"].full - expected).abs().max() < TOLERANCE


async def test_its_scores_of_a_chat_are_those_of_torchrls_own_wrapper(with_real_fleet, tokenizer):
    chat = History.from_chats([[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]])
    data = TensorDict(history=ChatHistory(full=chat, batch_size=[1]), batch_size=[1])
    options = {"tokenizer": tokenizer, "generate": False, "inplace": False}
    (ours,) = await with_real_fleet(lambda fleet: FleetWrapper(fleet, **options)(data))
    (theirs,) = TransformersWrapper(build_model(0), **options)(data)

    assert torch.equal(ours["tokens"].full, theirs["tokens"].full)
    assert torch.equal(ours["masks"].all_assistant_mask, theirs["masks"].all_assistant_mask)
    assert (ours["log_probs"].full - theirs["log_probs"].full)[1:].abs().max() < TOLERANCE


async def test_several_samples_of_a_prompt_differ_and_bad_settings_are_refused(with_real_fleet, tokenizer):
    def sample(fleet):
        with pytest.raises(TypeError, match="num_beams"):
            FleetWrapper(fleet, tokenizer=tokenizer, generate_kwargs={"num_beams": 2})
        policy = FleetWrapper(
            fleet, tokenizer=tokenizer, input_mode="text", num_samples=3, generate_kwargs=SETTINGS
        )
        with pytest.raises(KeyError, match="has no"):
            policy(build_input("tokens", tokenizer))
        return policy(build_input("text", tokenizer))

    samples = await with_real_fleet(sample)

    assert samples.batch_size == (2, 3) and samples[1, 2]["text"].prompt == QUESTIONS[1]
    assert len({tuple(row["tokens"].response.tolist()) for row in samples[0].unbind(0)}) == 3


@pytest.mark.parametrize("mode", ["history", "text", "tokens"])
async def test_it_runs_in_torchrls_collector(with_real_fleet, tokenizer, mode):
    # ChatEnv cannot start from token prompts of unlike lengths.
    questions = ["Hi", "Ho"] if mode == "tokens" else QUESTIONS

    def collect(fleet):
        loader = torch.utils.data.DataLoader([{"query": each} for each in questions], batch_size=2)
        env = ChatEnv.from_dataloader(loader, tokenizer=tokenizer, input_mode=mode, batch_size=(2,))
        policy = FleetWrapper(fleet, tokenizer=tokenizer, input_mode=mode, generate_kwargs=SETTINGS)
        collector = LLMCollector(env, policy=policy, dialog_turns_per_batch=4, total_dialog_turns=4)
        try:
            return list(collector)
        finally:
            collector.shutdown()

    (turns,) = await with_real_fleet(collect)

    assert turns.batch_size == (2, 2)
    for question, dialog in zip(questions, turns.unbind(0), strict=True):
        first, second = dialog.unbind(0)
        assert question in tokenizer.decode(second["tokens"].prompt)
        assert len(second["tokens"].prompt) > len(first["tokens"].prompt)
        assert_true_logprobs(second, second["masks"].all_assistant_mask)


async def test_the_ray_example_trains_on_each_group_once_though_a_worker_is_killed(
    with_real_fleet, vllm, ray_address, tmp_path, capsys
):
    """The last test, since it changes the engine's weights."""
    train = runpy.run_path(str(ROOT / "docs/examples/ray_pipeline.py"))["train"]
    trained = await with_real_fleet(
        lambda fleet: train(fleet, vllm.model, str(tmp_path), 13, kill_a_worker=True)
    )

    assert sorted(trained) == list(range(13))
    assert re.search("died with [48] rows in hand", capsys.readouterr().out)
