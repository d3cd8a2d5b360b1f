"""What a rank tells the agent of its model."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from huggingface_hub import constants as hub

from rollout_fleet.plugin.worker.proof.load_map import LoadMap
from rollout_fleet.protocol.engine import HEAD, Layout, RequestDefaults
from rollout_fleet.tensors.dtypes import dtype_name

_IN_PLACE_MODELS = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
"""Known to derive nothing from their parameters, which a write in place would leave stale."""


def describe_layout(worker: Any, known: LoadMap, adaptable: Collection[str]) -> Layout:
    model, config = worker.get_model(), worker.vllm_config
    # Such a kernel keeps a packed copy of its own, which a reload reports as done and never touches.
    emptied = [
        name for name, weight in model.named_parameters() if name.endswith("weight") and not weight.numel()
    ]
    # vLLM clears this flag if the base checkpoint ships a head, and then still ties the parameters.
    is_tied = bool(getattr(worker.model_config.hf_text_config, "tie_word_embeddings", False))
    is_plain = type(model).__name__ in _IN_PLACE_MODELS and worker.model_config.quantization is None
    # A tied head is never read, but it must be cast as the embeddings are to stay equal to them.
    dtypes = ({HEAD: worker.model_config.dtype} if is_tied and known.dtypes else {}) | known.dtypes
    return Layout(
        shapes=known.shapes,
        required=known.required,
        floating=known.floating,
        tied_head=is_tied or (HEAD in known.shapes and HEAD not in known.required),
        unprovable=f"its kernels keep {emptied[0]} outside the model's parameters" if emptied else None,
        in_place=is_plain and bool(known.placements) and not emptied and config.lora_config is None,
        dtypes={name: spelled for name, dtype in dtypes.items() if (spelled := dtype_name(dtype))},
        # Each copy of the model decodes requests of its own, and its first rank speaks for it.
        slots=0 if worker.rank else worker.scheduler_config.max_num_seqs,
        max_rank=config.lora_config.max_lora_rank if config.lora_config else 0,
        adaptable=frozenset(adaptable),
        takes_transfers=config.weight_transfer_config is not None,
        returns_experts=config.aux_output_config.enable_return_routed_experts,
        has_encoder=worker.model_config.is_multimodal_model,
        model_revision=find_commit(worker.model_config.model, worker.model_config.revision),
        max_model_len=worker.model_config.max_model_len,
        request_defaults=_describe_defaults(worker.model_config),
    )


def _describe_defaults(model_config: Any) -> RequestDefaults:
    defaults = model_config.get_diff_sampling_param()
    # The model's own generation_config.json gives only a default. Any other source also gives a cap.
    is_overridden = "max_new_tokens" in model_config.override_generation_config
    is_cap = model_config.generation_config != "auto" or is_overridden
    penalties = frozenset(name for name in ("presence_penalty", "frequency_penalty") if defaults.get(name))
    return RequestDefaults(penalties, defaults.get("max_tokens"), is_cap)


def find_commit(model: str, revision: str | None) -> str | None:
    """Returns the hub commit that vLLM loaded, given the model and the revision in its config.

    vLLM resolves a revision once, before it reads any file, and keeps the commit as the attribute `resolved`.
    With HF_HUB_OFFLINE it replaces the model's name by its snapshot in the hub's cache instead.
    """
    folder = Path(model).resolve()
    is_snapshot = folder.parent.name == "snapshots" and folder.is_relative_to(
        Path(hub.HF_HUB_CACHE).resolve()
    )
    if hub.HF_HUB_OFFLINE and is_snapshot:
        return folder.name
    return getattr(revision, "resolved", None)
