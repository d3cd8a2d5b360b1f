"""The model that all clients' scripts train. Each runs as `SCRIPT URL MODEL`, without this project."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

URL, MODEL = sys.argv[1], Path(sys.argv[2])
PROMPT = list(range(2, 50))


def load():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


@torch.no_grad()
def train(model, share=0.01):
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter += 0.1 * torch.randn_like(parameter) * (torch.rand_like(parameter) < share)


@torch.no_grad()
def gap(model, tokens, logprobs):
    logits = model(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
    return (expected - torch.tensor(logprobs)).abs().max().item()
