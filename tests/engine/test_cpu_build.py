"""The CPU build has only AVX2 kernels, so its vLLM must ask for no others, even on a newer processor."""

import subprocess

from tests.engine.vllm_process import vllm_python

ON_A_NEWER_PROCESSOR = """
import torch

for instructions in ("avx512", "avx512_bf16", "amx_tile", "amx_fp16"):
    setattr(torch.cpu, f"_is_{instructions}_supported", lambda: True)

from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

convolution = torch.nn.Conv1d(32, 32, 4, groups=32, dtype=torch.bfloat16)
dispatch_cpu_unquantized_gemm(convolution, remove_weight=True)
print(_get_attn_isa(torch.bfloat16, block_size=32), list(convolution.weight.shape))
"""


def test_on_a_processor_with_amx_attention_keeps_to_avx2_and_a_convolution_is_not_packed():
    ran = subprocess.run([vllm_python(), "-P", "-c", ON_A_NEWER_PROCESSOR], capture_output=True, text=True)

    assert ran.stdout.endswith("vec [32, 1, 4]\n"), ran.stdout + ran.stderr
