"""Sends three deltas with SkyRL's own publisher, and samples with its client after each."""

import asyncio
import json

from policy import MODEL, PROMPT, URL, gap, load, train
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import RemoteInferenceClient
from skyrl.backends.skyrl_train.weight_sync.control_plane import SkyrlWeightSyncClient
from skyrl.backends.skyrl_train.weight_sync.delta.trainer import (
    DeltaTrainerInitInfo,
    DeltaTrainerWeightTransferEngine,
)
from vllm.distributed.weight_transfer.base import ModuleSource


async def main():
    async def sample():
        batch = {
            "prompt_token_ids": [PROMPT],
            "sampling_params": {"max_tokens": 12, "logprobs": 0},
            "session_ids": ["a"],
        }
        output = await client.generate(batch)
        return output["response_ids"][0], output["response_logprobs"][0]

    model, scratch = load(), MODEL.parent.parent
    client = RemoteInferenceClient(
        proxy_url=URL, server_urls=[URL], data_parallel_size=1, model_name="policy"
    )
    info = DeltaTrainerInitInfo(
        rank=0,
        base_model_path=str(MODEL),
        sync_dir=str(MODEL.with_name("deltas")),
        local_checkpoint_dir=str(scratch / "unused"),
        publish_staging_dir=str(scratch / "publishing"),
    )
    sender = DeltaTrainerWeightTransferEngine.trainer_init(
        info, client=SkyrlWeightSyncClient([URL]), source=ModuleSource(model)
    )
    sender.skyrl_set_reset_prefix_cache(True)
    gaps, slept = [], []
    for _ in range(3):
        train(model)
        await asyncio.to_thread(sender.send_weights)
        gaps.append(gap(model, *await sample()))
    for action in (client.sleep, client.wake_up):
        await action()
        slept.append(await client.is_sleeping())
    gaps.append(gap(model, *(last := await sample())))
    seen = {
        "gaps": gaps,
        "gap_to_base": gap(load(), *last),
        "slept": slept,
        "world_size": await client.get_world_size(),
    }
    await client.teardown()
    print(json.dumps(seen))


asyncio.run(main())
