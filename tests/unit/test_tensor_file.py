"""Our safetensors reader and writer, held against the safetensors library and torch."""

import contextlib
import json
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollout_fleet.client.snapshot import take_snapshot
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.tensor import CHUNK_BYTES, is_finite
from rollout_fleet.weights.tensor_file import read_tensors, write_tensors

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


@st.composite
def tensors(draw, dtypes=(*FLOATS, torch.int64, torch.int32, torch.int8, torch.uint8)):
    dtype, shape = draw(st.sampled_from(dtypes)), draw(st.lists(st.integers(0, 3), max_size=3))
    size = torch.Size(shape).numel() * dtype.itemsize
    data = draw(
        st.lists(st.sampled_from([0x7F, 0xFF, 0x80]) | st.integers(0, 255), min_size=size, max_size=size)
    )
    return (
        torch.tensor(data, dtype=torch.uint8).view(dtype).reshape(shape)
        if size
        else torch.empty(shape, dtype=dtype)
    )


states = st.dictionaries(st.text('abé"\\ ', min_size=1, max_size=4), tensors(), min_size=1, max_size=4)


def bits(tensor):
    return tensor.dtype, tensor.shape, tensor.reshape(-1).view(torch.uint8).tolist() if tensor.numel() else []


@contextlib.contextmanager
def scratch_file():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder, "model.safetensors")


@given(states)
def test_the_library_reads_what_we_write_bit_for_bit(state):
    with scratch_file() as path:
        write_tensors(path, take_snapshot(state).tensors)
        loaded = safetensors.torch.load_file(path)

        assert {name: bits(loaded[name]) for name in loaded} == {name: bits(state[name]) for name in state}


@given(states)
def test_we_read_what_the_library_writes_bit_for_bit(state):
    def contents(raw):
        return {name: (each.dtype, each.shape, b"".join(each.chunks())) for name, each in raw.items()}

    with scratch_file() as path:
        safetensors.torch.save_file(state, path)

        assert contents(read_tensors(path)) == contents(take_snapshot(state).tensors)


@given(tensors(FLOATS))
def test_finiteness_agrees_with_torch(tensor):
    raw = take_snapshot({"weight": tensor}).tensors["weight"]

    assert all(is_finite(raw.dtype, chunk) for chunk in raw.chunks()) == tensor.double().isfinite().all()


numbers = st.lists(st.integers(-1, 4) | st.just(2**70), max_size=3)
entries = st.fixed_dictionaries(
    {"dtype": st.sampled_from(["U8", "F32", "X", 3]), "shape": numbers, "data_offsets": numbers}
)


@given(st.dictionaries(st.text(max_size=2), entries | st.none(), max_size=2) | numbers, st.binary(max_size=4))
def test_any_header_is_read_whole_or_refused_by_name(header, data):
    text = json.dumps(header).encode()
    with scratch_file() as path:
        path.write_bytes(len(text).to_bytes(8, "little") + text + data)
        try:
            assert b"".join(chunk for each in read_tensors(path).values() for chunk in each.chunks()) == data
        except BadWeights as error:
            assert str(path) in str(error)


def test_a_nan_in_a_later_chunk_is_found(tmp_path):
    weight = torch.zeros(CHUNK_BYTES + 1, dtype=torch.bfloat16)
    weight[-1] = torch.nan

    with pytest.raises(BadWeights, match="weight holds a NaN"):
        write_tensors(tmp_path / "file", take_snapshot({"weight": weight}).tensors, finite={"weight"})


def test_a_file_that_shrinks_while_it_is_read_is_refused(tmp_path):
    write_tensors(tmp_path / "file", take_snapshot({"weight": torch.zeros(4)}).tensors)
    opened = read_tensors(tmp_path / "file")
    (tmp_path / "file").write_bytes(b"")

    with pytest.raises(BadWeights, match="cut short while"):
        opened["weight"].hash()
