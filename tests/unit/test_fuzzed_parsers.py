"""Whatever a parser is given, it returns a result or raises the one error that its callers handle."""

import base64
import json
import struct
from contextlib import nullcontext, suppress
from functools import partial
from types import SimpleNamespace

import aiohttp
import msgspec
import pytest
import typer
import zstandard
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollout_fleet import WeightVersion
from rollout_fleet.api.uris import parts_inside
from rollout_fleet.cli.flags import parse_duration
from rollout_fleet.client.connection.manifest_file import load_manifests
from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.gateway.compat.engine_totals import EngineTotals
from rollout_fleet.gateway.continuation.partial_response import Failed, PartialResponse
from rollout_fleet.gateway.continuation.request import GenerationRequest
from rollout_fleet.protocol import http
from rollout_fleet.protocol.replica import WeightUpdate
from rollout_fleet.protocol.target_history import TargetHistory
from rollout_fleet.protocol.version_constraint import VersionConstraint
from rollout_fleet.runtime.http.relay import read_events
from rollout_fleet.runtime.http.server import has_token
from rollout_fleet.tensors.ipc_handles import from_json
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.delta.codec import DamagedPatch, decode_patch
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.manifest import MANIFEST_NAME, encode_manifest, record_tensors
from rollout_fleet.weights.format.tensor_file import read_tensors
from rollout_fleet.weights.importers import skyrl
from rollout_fleet.weights.importers.peft import AdapterConfig
from rollout_fleet.weights.store.paths import folder_at
from tests.support.contents import store_at
from tests.support.models.skyrl_deltas import save_delta
from tests.support.models.toy_weights import save_toy, toy_tensors
from tests.support.mutations import odd_documents, spliced
from tests.support.processes import ROOT

pytestmark = pytest.mark.timeout(60)


class MemoryFolder(Folder):
    """Thousands of cases would take long on a disk."""

    threads = 1
    clear = create = create_once = remove = None

    def __init__(self, files, path=()):
        self.files, self.path = files, path

    @classmethod
    def copy_of(cls, root):
        paths = (path for path in root.rglob("*") if path.is_file())
        return cls({path.relative_to(root).parts: path.read_bytes() for path in paths})

    def having(self, name, data):
        return MemoryFolder(self.files | {(*self.path, name): data}, self.path)

    def __truediv__(self, name):
        return MemoryFolder(self.files, (*self.path, self._checked_name(name)))

    @property
    def parent(self):
        return MemoryFolder(self.files, self.path[:-1])

    @property
    def uri(self):
        return "/".join(("memory://", *self.path))

    def names(self):
        return sorted(path[-1] for path in self.files if path[:-1] == self.path)

    def find(self, name):
        data = self.files.get((*self.path, self._checked_name(name)))
        return None if data is None else len(data)

    def _read(self, name, start, end):
        self.size(name)
        return self.files[*self.path, name][start:end]


def fuzz(parse, document, errors):
    """Tries each odd value in each place of a sound document, and then seeded damage to its bytes."""

    def attempt(text):
        with suppress(errors):
            parse(text)

    parse(sound := json.dumps(document).encode())
    for text in odd_documents(document):
        attempt(text)
    settings(max_examples=30)(given(spliced(sound))(attempt))()


def loaded(text):
    """For a parser that begins with JSON's values."""
    with suppress(RecursionError):
        return json.loads(text)


def read_whole(checkpoint):
    with checkpoint.rebuilt() if checkpoint.deltas else nullcontext(checkpoint.start) as tensors:
        hashes = {name: each for run in tensors.ranges for name, each in tensors.hash_range(run).items()}
        checkpoint.verify(record_tensors(tensors.tensor_specs, hashes))


def test_a_safetensors_header():
    def parse(header):
        folder = MemoryFolder({("model.safetensors",): struct.pack("<Q", len(header)) + header + bytes(4)})
        read_whole(open_checkpoint(folder))

    tensor = {"dtype": "F16", "shape": [2, 1], "data_offsets": [0, 4]}
    empty = {"dtype": "U8", "shape": [0, 1], "data_offsets": [4, 4]}
    fuzz(parse, {"__metadata__": {"format": "pt"}, "a": tensor, "b": empty}, BadWeights)


def test_a_header_whose_sizes_are_too_long_to_print():
    size = 10**4300 - 1
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()

    with pytest.raises(BadWeights, match="damaged header"):
        read_tensors(MemoryFolder({("file",): struct.pack("<Q", len(header)) + header}), "file")


def test_an_index_of_shards(tmp_path):
    shard = (save_toy(tmp_path) / "model.safetensors").read_bytes()
    with_index = partial(MemoryFolder({("shard",): shard}).having, "model.safetensors.index.json")

    fuzz(lambda text: open_checkpoint(with_index(text)), {"weight_map": {"a": "shard"}}, BadWeights)


@pytest.mark.parametrize("version", ["version-1", "version-2"], ids=["full", "delta"])
def test_a_versions_manifest_with_a_checksum_that_fits(version):
    folder = MemoryFolder.copy_of(ROOT / "tests/unit/samples/store-gaps-zstd") / "epoch-0" / version
    sound = json.loads(folder.read(MANIFEST_NAME))
    tensors = sound.pop("tensors")  # the digest stands guard over these

    def parse(text):
        with suppress(ValueError, RecursionError, TypeError):
            text = encode_manifest({"tensors": tensors} | msgspec.json.decode(text))
        checkpoint = open_checkpoint(folder.having(MANIFEST_NAME, text))
        checkpoint.read_side_files()
        if checkpoint.manifest.pieces != pieces:
            read_whole(checkpoint)

    pieces = open_checkpoint(folder).manifest.pieces
    fuzz(parse, sound, BadWeights)


def test_a_skyrl_delta(tmp_path):
    old = toy_tensors(0)
    save_toy(tmp_path / "base", 0)
    save_delta(tmp_path, 1, old, old | {"model.norm.weight": old["model.norm.weight"] + 1})
    folder = MemoryFolder.copy_of(tmp_path) / "delta-00000001"

    def parse(name, data):
        read_whole(skyrl.open_deltas(folder.having(name, data), None, lambda _: None)[1])

    @given(spliced(folder.read("payload.safetensors")))
    def with_a_damaged_payload(payload):
        with suppress(BadWeights):
            parse("payload.safetensors", payload)

    fuzz(partial(parse, "manifest.json"), json.loads(folder.read("manifest.json")), BadWeights)
    with_a_damaged_payload()


@given(st.lists(st.binary(max_size=3), min_size=4, max_size=4), st.sampled_from([1, 2, 4, 8]))
@example([b"\0", b"\0", b"\x80", b"\1\2"], 2)
def test_a_patch_of_any_sound_frames(streams, width):
    frames = [zstandard.compress(stream) if stream else b"" for stream in streams]
    with suppress(DamagedPatch):
        places, steps = decode_patch(struct.pack("<4I", *map(len, frames)) + b"".join(frames), 64, width)
        assert len(places) == len(steps) and 0 <= places.min() <= places.max() < 64 // width


def scales_of(text, module="model.layers.0.self_attn.q_proj"):
    return AdapterConfig.read(text, "config").scales({f"{module}.lora_A.weight": (2, 4)})


def with_pattern(key):
    return json.dumps({"lora_alpha": 1, "alpha_pattern": {key: 4}}).encode()


def test_an_adapters_configuration():
    config = {"peft_type": "LORA", "lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"q_proj": 2}}

    fuzz(scales_of, config | {"bias": "none", "use_dora": False, "init_lora_weights": True}, BadWeights)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.lists(st.sampled_from([*"()[]|.^$-a\\", ".*", r"\d+", "(.|.)" * 20, "(" * 250, ")" * 250])))
def test_a_key_of_alpha_pattern(parts):
    with suppress(BadWeights):
        scales_of(with_pattern("".join(parts)))


def test_a_pattern_is_refused_if_matching_it_could_take_for_ever():
    assert set(scales_of(with_pattern(r"layers\.(0|1|2|3)\..*(q|k|v)_proj")).values()) == {2}
    with pytest.raises(BadWeights, match="too intricate"):
        scales_of(with_pattern("(.|.)" * 13 + "x"))
    with pytest.raises(BadWeights, match="over 256 characters"):
        scales_of(with_pattern(".*.*.*x"), "." * 257)


def test_a_ledger():
    ledger = TargetHistory().advance(
        WeightUpdate("id", WeightVersion(1, 2), "s3://bucket/step", "0" * 32), 1.0
    )
    ((key, sound),) = ledger.to_data().items()

    def parse(text):
        TargetHistory.from_config_map({"data": {key: text.decode(errors="replace")}}).to_data()

    fuzz(parse, json.loads(sound), ValueError)


def test_ipc_handles():
    def parse(text):
        from_json(loaded(text))

    fuzz(parse, {"handles": [{"$bytes": "AAE="}, {"$torch": "float16"}], "a_pickled": None}, ValueError)


def test_an_error_that_another_server_sent():
    fuzz(http.message_of, {"error": {"message": "No."}}, ())


def test_a_streams_saved_state():
    cursor = Cursor(0, 1)
    cursor.advance("check")

    fuzz(
        lambda text: Cursor(0, 1).load([loaded(text)]),
        cursor.state_dict(),
        ValueError,
    )


def test_a_manifest_file(tmp_path):
    sound = b"kind: RolloutReplica\nmetadata: &m {name: a}\nspec:\n  <<: *m\n  model: !!str b\n"

    @given(spliced(sound))
    @example(sound.replace(b"!!str", b"!!bool"))
    @example(sound.replace(b"!!str b", b'!!int ""'))
    @example(b"[" * 600)
    def parse(text):
        (tmp_path / "fleet.yaml").write_bytes(text)
        with suppress(ValueError):
            load_manifests(tmp_path / "fleet.yaml")

    parse()


@given(st.lists(st.sampled_from(["/", "..", ".", "store", "-2", "%2e", "\0", "\\", "://", "é" * 200])))
def test_a_source_uri_is_refused_or_lies_inside_the_store(parts):
    store = store_at(ROOT / "store")
    uri = store.uri + "".join(parts)
    with suppress(BadWeights):
        path = folder_at(store, uri).path
        assert path.is_relative_to(store.path) and ".." not in path.parts

    assert parts_inside(store.uri, uri.replace("file", "s3", 1)) is None


@given(st.sampled_from([http.MIN_VERSION_HEADER, http.EXACT_VERSION_HEADER]), st.text("019:-+_ ٣²\n\udcff"))
@example(http.MIN_VERSION_HEADER, "9" * 5000)
def test_a_version_header(name, text):
    with suppress(http.BadRequest):
        demand = VersionConstraint.of({name: text}, 3)
        assert VersionConstraint.of(demand.headers(), 4) == demand


@given(
    st.sampled_from(["Basic ", "Bearer ", "basic ", "Digest ", "Basic", ""]),
    st.text("sec=ret: é\udcff") | spliced(b"user:secret").map(lambda pair: base64.b64encode(pair).decode()),
)
@example("Bearer ", "secret")
@example("Basic ", "OnNlY3JldA==")
def test_an_authorization_header_opens_only_with_the_token(scheme, given):
    opens = has_token(SimpleNamespace(headers={"Authorization": scheme + given}), "secret")

    if opens and scheme.lower() == "basic ":
        assert base64.b64decode(given).partition(b":")[2] == b"secret"
    else:
        assert opens is ((scheme, given) == ("Bearer ", "secret"))


@given(st.lists(st.sampled_from([b"\n", b"\n\n", b"data: {}", b"}\n\ndata: {", b"\r\n", b"\xc3"])))
async def test_a_stream_gives_whole_events_however_it_is_cut(pieces):
    left, read = iter(pieces), []

    async def readany():
        return next(left, b"")

    try:
        while events := await read_events(SimpleNamespace(readany=readany)):
            read.append(events)
        assert b"".join(read) == b"".join(pieces)
    except aiohttp.ClientPayloadError:
        assert b"".join(pieces).startswith(b"".join(read)) and b"".join(read) != b"".join(pieces)
    assert all(events.endswith(b"\n\n") for events in read)


def test_a_chunk_of_a_stream():
    order = GenerationRequest(http.COMPLETIONS_PATH, b'{"prompt": [1], "stream": true}')
    choice = {"text": "a", "token_ids": [2], "prompt_token_ids": [1], "finish_reason": None}

    def parse(text):
        with suppress(StopIteration):  # the first replica's chunks are taken with no wait
            PartialResponse(order).take(text).send(None)

    fuzz(parse, {"id": "a", "choices": [choice], "error": None}, (msgspec.DecodeError, Failed))


@given(spliced(b'# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{num_gpu_blocks="8"} 1.0\n'))
def test_an_engines_metrics(page):
    totals = EngineTotals()
    with suppress(ValueError):
        totals.add(page)
    totals.render()


@given(st.text("019.hms -٣", max_size=8))
def test_a_duration(text):
    with suppress(typer.BadParameter):
        assert parse_duration(text) > 0
