"""Prompts in a Parquet file give the same rows through each library that people read it with."""

import datasets
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from rollout_fleet.client.sampling.tables import rows_of
from tests.support.models.toy_serving import model

ROWS = [
    {"prompt": [{"role": "user", "content": "Hi"}], "answer": "a", "extra info": {"tests": [1, 2]}},
    {"prompt": [{"role": "user", "content": "Ho"}], "answer": None, "extra info": {"tests": []}},
]


def dataset(file):
    return datasets.Dataset(pq.read_table(file))


TABLES = {
    "pandas": pd.read_parquet,
    "pandas on Arrow": lambda file: pd.read_parquet(file, dtype_backend="pyarrow"),
    "polars": pl.read_parquet,
    "Arrow table": pq.read_table,
    "Arrow batch": lambda file: pq.read_table(file).to_batches()[0],
    "Arrow reader": lambda file: pq.read_table(file).to_reader(),
    "Arrow dataset": pyarrow.dataset.dataset,
    "datasets": dataset,
    "datasets as pandas": lambda file: dataset(file).with_format("pandas"),
    "datasets, streamed as Arrow": lambda file: dataset(file).to_iterable_dataset().with_format("arrow"),
}


@pytest.fixture
def file(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), path := tmp_path / "prompts.parquet")
    return path


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_gives_its_rows(file, kind):
    assert list(rows_of(TABLES[kind](file))) == ROWS


@pytest.mark.parametrize("kind", ["pandas", "polars", "Arrow table", "datasets"])
def test_a_column_gives_its_values(file, kind):
    assert list(rows_of(TABLES[kind](file)["prompt"])) == [row["prompt"] for row in ROWS]


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (pl.scan_parquet, "collect"),
        (lambda file: file, "read the file first"),
        (lambda file: datasets.DatasetDict(train=dataset(file)), "split"),
        (lambda file: pq.read_table(file).to_pydict(), "dict of each row"),
        (lambda _: {"a", "b"}, "sort it"),
        (pq.ParquetFile, "Give a list"),
    ],
)
def test_a_source_that_does_not_iterate_over_prompts_is_refused(file, make, cure):
    with pytest.raises(TypeError, match=cure):
        rows_of(make(file))


@pytest.mark.parametrize("kind", ["pandas", "datasets, streamed as Arrow"])
async def test_a_stream_samples_a_tables_rows(rig, fleet, file, kind):
    run = await fleet.begin(model(0))
    groups = [group async for group in run.rollouts(TABLES[kind](file), max_tokens=1)]

    assert {group.index: {"prompt": group.prompt, **group.metadata} for group in groups} == dict(
        enumerate(ROWS)
    )
