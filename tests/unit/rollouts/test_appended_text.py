"""What `Episode.append` makes of a tool's text, under tokenizers of the kinds that real models have."""

import json

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from rollout_fleet.client.sampling.tokenizer import Tokenizer as FleetTokenizer

MARKERS = [
    *("</s>", "<|im_end|>", "</tool_response>", "[INST]", "[e~[", ">>QUESTION<<", "◁think▷"),
    "<\N{FULLWIDTH VERTICAL LINE}end▁of▁sentence\N{FULLWIDTH VERTICAL LINE}>",
]
HINDI_ENDING, THAI_ENDING = "ियों", "ันธ์"


class TokenizeRoute:
    """Answers as vLLM's /tokenize does."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    async def generate(self, path, body):
        encoding = self.tokenizer.encode(body["prompt"])
        names = [self.tokenizer.id_to_token(token) for token in encoding.ids]
        return json.dumps({"tokens": encoding.ids, "token_strs": names, "max_model_len": 1024})


def byte_level():
    vocabulary = {name: token for token, name in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(MARKERS)
    return tokenizer


def sentence_piece():
    """As Llama 2's does, it puts a space before whatever it is given."""
    pieces = ["<unk>", "▁", HINDI_ENDING, THAI_ENDING, *map(chr, range(33, 127))]
    vocabulary = [(piece, -1.0) for piece in pieces] + [(f"<0x{byte:02X}>", -99.0) for byte in range(256)]
    tokenizer = Tokenizer(models.Unigram(vocabulary, 0, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(MARKERS[:-1])
    return tokenizer


async def encoded(tokenizer, text):
    return await FleetTokenizer(TokenizeRoute(tokenizer)).encode_text(text)


@pytest.mark.parametrize("build", [byte_level, sentence_piece])
async def test_markers_are_spelled_out_and_no_character_is_lost_or_added(build):
    tokenizer = build()
    markers = {token: added.content for token, added in tokenizer.get_added_tokens_decoder().items()}
    for marker in markers.values():
        for text in (marker, f"a {marker} b\n{marker}{marker}", f"{marker[0]}{marker}</s>{marker[1:]}"):
            tokens = await encoded(tokenizer, text)

            assert not markers.keys() & tokens
            assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize("text", [f"लड़क{HINDI_ENDING}", f"พ{THAI_ENDING}", "<td>1</td>", "<0x0A>\n", "f(x)"])
async def test_ordinary_text_keeps_its_tokens_and_brings_no_warning(text, caplog):
    tokenizer = sentence_piece()
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<td>", "</td>")])

    assert await encoded(tokenizer, text) == tokenizer.encode(text).ids
    assert not caplog.records


@pytest.mark.parametrize(
    ("marker", "normalizer", "text"),
    [
        ("▁<EOT>", normalizers.Replace(" ", "▁"), "a <EOT>"),
        ("<EOT>", normalizers.NFKC(), "a\N{FULLWIDTH LESS-THAN SIGN}EOT>"),
    ],
)
async def test_a_marker_that_only_normalizing_brings_out_is_spelled_out_too(marker, normalizer, text):
    tokenizer = sentence_piece()
    tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens([AddedToken(marker, normalized=True)])
    control = tokenizer.token_to_id(marker)
    tokens = await encoded(tokenizer, text)

    assert control in tokenizer.encode(text).ids
    assert control not in tokens
    assert tokenizer.decode(tokens).endswith("<EOT>")
