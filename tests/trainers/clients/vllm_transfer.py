"""Broadcasts two versions with vLLM's own weight sync client, and samples after each."""

import json
from concurrent.futures import ThreadPoolExecutor

import requests
from gloo_backend import join_group
from policy import PROMPT, URL, gap, load, train
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.utils.network_utils import get_open_port

client, model, gaps = HTTPVLLMWeightSyncClient(URL), load(), []
port, size = get_open_port(), requests.get(f"{URL}/get_world_size").json()["world_size"] + 1
with ThreadPoolExecutor() as pool:
    info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
    joined = pool.submit(client.init_weight_transfer_engine, info)
    group = join_group(port, 0, size)
    joined.result()
    for _ in range(2):
        train(model)
        client.start_weight_update()
        for name, tensor in model.named_parameters():
            info = {"names": [name], "dtype_names": ["float32"], "shapes": [list(tensor.shape)]}
            received = pool.submit(client.update_weights, info)
            group.broadcast(tensor.detach(), 0).wait()
            received.result()
        client.finish_weight_update()
        body = {"prompt": PROMPT, "logprobs": 0, "return_token_ids": True}
        (choice,) = requests.post(f"{URL}/v1/completions", json=body).json()["choices"]
        gaps.append(gap(model, *(last := (choice["token_ids"], choice["logprobs"]["token_logprobs"]))))
client.shutdown_weight_transfer_engine()
print(json.dumps({"gaps": gaps, "gap_to_base": gap(load(), *last)}))
