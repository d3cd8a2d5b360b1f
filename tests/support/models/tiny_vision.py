"""A tiny Idefics3 with random weights, pictures for it, and the logprobs that transformers gives for them."""

import base64
import json
import struct
import zlib
from functools import cache

import torch
from transformers import AutoTokenizer, Idefics3Config, Idefics3ForConditionalGeneration

from tests.support.models.tiny_llama import build_model, save_model

SIDE, PATCH = 32, 2
IMAGE_TOKEN, PICTURE_TOKENS = 258, 64
"""Each picture stands in a prompt as this token, so many times over."""

_SPECIAL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "{% endif %}\n{% endfor %}assistant: "
)


@cache
def build_vision_model(seed):
    vision = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = Idefics3Config(
        vision_config=vision | {"image_size": SIDE, "patch_size": PATCH, "initializer_range": 0.1},
        text_config=build_model(0).config.to_dict() | {"vocab_size": 320, "tie_word_embeddings": False},
        image_token_id=IMAGE_TOKEN,
        pad_token_id=None,
        scale_factor=2,
    )
    torch.manual_seed(seed)
    return Idefics3ForConditionalGeneration(config).eval()


def save_vision_model(folder, seed=0):
    save_model(folder, 0)  # for its tokenizer
    build_vision_model(seed).save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(_SPECIAL_TOKENS, special_tokens=True)
    tokenizer.chat_template = _CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    images = {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": SIDE},
        "max_image_size": {"longest_edge": SIDE},
        "do_image_splitting": False,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    processor = {"processor_class": "Idefics3Processor", "image_seq_len": PICTURE_TOKENS}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps(processor))
    return folder


def pixels(seed):
    """Returns rows of RGB values, at the size that the model takes, so that nothing resamples them."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (SIDE, SIDE, 3), dtype=torch.uint8, generator=generator)


def png(seed):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = struct.pack(">IIBBBBB", SIDE, SIDE, 8, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.numpy().tobytes() for row in pixels(seed)))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


def data_url(seed):
    return "data:image/png;base64," + base64.b64encode(png(seed)).decode()


def logprobs_given_picture(model, token_ids, seed):
    """Returns the logprob of each token after the first, for tokens that show the picture of `seed` once."""
    tokens = torch.tensor([token_ids])
    pixel_values = pixels(seed).permute(2, 0, 1)[None, None] / 127.5 - 1
    with torch.no_grad():
        logits = model(input_ids=tokens, pixel_values=pixel_values).logits[0, :-1]
    return logits.log_softmax(-1).gather(-1, tokens[0, 1:, None])[:, 0].tolist()
