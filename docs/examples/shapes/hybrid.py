"""Generate, sleep, train, publish, wake: teaches a model to write digits, on the GPUs that it samples on.

It runs in the pods of hybrid.yaml: torchrun hybrid.py MODEL STEPS
"""

import os
import signal
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from rollout_fleet import Fleet

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
is_first = dist.get_rank() == 0
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)  # it has no state to take off the GPU


def together(action):
    """The fleet is one, so one rank tells it, once all are ready."""
    dist.all_reduce(torch.zeros(1))
    if is_first:
        action()
    dist.all_reduce(torch.zeros(1))


fleet = Fleet.connect()
together(fleet.wake)  # in case an earlier trainer left it asleep
run = fleet.begin(model, collective=True)
for step in range(1, int(sys.argv[2]) + 1):
    (group,) = fleet.generate("Count:", group_size=8, max_tokens=16)
    together(lambda: fleet.sleep(level=2))

    batch = group.to_tensors(device=device)
    rewards = torch.tensor([sum(map(str.isdigit, each.text)) / 16 for each in group], device=device)
    tokens, sampled = batch["input_ids"], batch["loss_mask"][:, 1:]
    logprobs = model.to(device)(tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    gap = (logprobs - batch["logprobs"][:, 1:])[sampled].abs().max()
    (-(rewards - rewards.mean())[:, None] * logprobs)[sampled].mean().backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()

    publication = run.publish(model, version=step)
    model.cpu()
    torch.cuda.empty_cache()
    together(fleet.wake)
    publication.wait()
    print(f"step {step}: reward {rewards.mean():.3f}, logprobs within {gap:.6f} of the trainer's", flush=True)

fleet.close()
print("Done. Delete the fleet to free its GPUs.", flush=True)
signal.pause()  # Kubernetes starts a container that ends again
