"""Samples with the OpenAI SDK and with TRL's clients, and loads two adapters as TRL's trainer does."""

import json
from types import SimpleNamespace
from urllib.parse import urlsplit

import accelerate
import openai
import peft
import requests
from policy import MODEL, PROMPT, URL, gap, load, train
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.generation.vllm_client import VLLMClient
from trl.trainer.async_grpo_trainer import select_adapter_sync


def use_openai():
    address = urlsplit(URL)
    client = openai.OpenAI(base_url=f"http://{address.hostname}:{address.port}/v1")
    short = {"model": "policy", "max_tokens": 5, "temperature": 0, "extra_body": {"ignore_eos": True}}
    messages = [{"role": "user", "content": "Hi"}]
    completion = client.completions.create(prompt="Hi", **short)
    chat = client.chat.completions.create(messages=messages, **short)
    chunks = client.chat.completions.create(messages=messages, stream=True, **short)
    errors = []
    for mistake in ({"model": "other"}, {"max_tokens": 10**6}):
        try:
            client.completions.create(prompt="Hi", **short | mistake)
        except openai.APIStatusError as error:
            errors.append(type(error).__name__)
    (choice,) = completion.choices
    return {
        "completion": [
            choice.finish_reason,
            completion.usage.completion_tokens,
            choice.weight_versions[0]["version"],
        ],
        "chat": [chat.choices[0].message.role, chat.usage.completion_tokens],
        "stream": "".join(each.choices[0].delta.content or "" for each in chunks)
        == chat.choices[0].message.content,
        "errors": errors,
    }


def sample(name):
    body = {"model": name, "prompt": PROMPT, "logprobs": 0, "return_token_ids": True, "cache_salt": name}
    (choice,) = requests.post(f"{URL}/v1/completions", json=body).json()["choices"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


seen = {"openai": use_openai()}
accelerate.PartialState(cpu=True)  # TRL's logger needs it

client = VLLMClient(base_url=URL)
batch = client.generate([PROMPT], n=2, max_tokens=8)
client.reset_prefix_cache()
pairs = zip(batch["completion_ids"], batch["logprobs"], strict=True)
gaps = [gap(load(), tokens, [top[0] for top in logprobs]) for tokens, logprobs in pairs]

control = AsyncVLLMClient(URL)
control.wait_for_server_ready()
model = peft.get_peft_model(load(), peft.LoraConfig(r=4, target_modules="all-linear"))
info = control.get_server_info()
seen["trl_chooses_adapters"] = select_adapter_sync(info, model, SimpleNamespace(max_staleness=4))
for version in (1, 2):
    train(model, share=1)
    model.save_pretrained(folder := MODEL.with_name(f"trl-policy-v{version}"))
    control.pause()
    control.load_lora_adapter(folder.name, str(folder))
    control.resume()
    control.unload_lora_adapter(f"trl-policy-v{version - 1}")
    gaps.append(gap(model, *(last := sample(folder.name))))
print(json.dumps(seen | {"gaps": gaps, "gap_to_base": gap(load(), *last)}))
