"""Reads the rows of whatever holds a user's prompts.

A table does not iterate over its rows: pandas gives the names of its columns, and Arrow and polars give the
columns. Each kind is known by its methods, so none of those libraries is imported.
"""

import math
from collections.abc import Iterable, Mapping, Set
from io import TextIOBase
from os import PathLike
from typing import Any

import numpy as np

_ARROW_BATCH_ROWS = 1024
_DATA_FILE_SUFFIXES = (".jsonl", ".json", ".csv")


def rows_of(source: Any) -> Iterable[Any]:
    """Returns the rows of a table as dicts, the values of a column, and any other iterable as it is.

    Raises TypeError for a source that iterates over something other than prompts.
    """
    if advice := _advice_for(source):
        raise TypeError(f"Give an iterable of prompts, not a {type(source).__name__}. {advice}")
    if hasattr(source, "itertuples"):  # a pandas DataFrame
        names = list(source.columns)
        return (_from_pandas(dict(zip(names, row, strict=True))) for row in source.itertuples(False, None))
    if hasattr(source, "iloc"):  # a pandas Series
        return map(_from_pandas, source)
    if hasattr(source, "iter_rows"):  # a polars DataFrame
        return source.iter_rows(named=True)  # type: ignore[no-any-return]
    if hasattr(source, "to_frame") and hasattr(source, "to_list"):  # a polars Series
        return (row[0] for row in source.to_frame().iter_rows())
    if hasattr(source, "to_pylist"):  # an Arrow table, record batch or array
        starts = range(0, len(source), _ARROW_BATCH_ROWS)
        return (row for start in starts for row in source.slice(start, _ARROW_BATCH_ROWS).to_pylist())
    if hasattr(source, "read_next_batch"):  # an Arrow reader
        return (row for batch in source for row in batch.to_pylist())
    if hasattr(source, "to_batches"):  # an Arrow dataset or scanner
        return (row for batch in source.to_batches() for row in batch.to_pylist())
    if hasattr(source, "with_format") and _is_formatted_as_a_table(source):  # a Hugging Face dataset
        return source.with_format(None)  # type: ignore[no-any-return]
    return source  # type: ignore[no-any-return]


def _advice_for(source: Any) -> str | None:
    """Returns what to do instead, if iterating over the source would not give prompts."""
    if isinstance(source, Mapping):
        return "Put one prompt in a list, choose a dataset's split, or make a dict of each row."
    if isinstance(source, str | bytes | PathLike):
        return "Put one prompt in a list, or read the file first."
    if isinstance(source, Set):
        return "Its order changes from one process to the next, so sort it."
    if isinstance(source, TextIOBase) and str(getattr(source, "name", "")).endswith(_DATA_FILE_SUFFIXES):
        return "Its lines would be sampled as text, so parse them first."
    if hasattr(source, "collect_schema") and hasattr(source, "collect"):  # a polars LazyFrame
        return "Call its collect()."
    if isinstance(source, Iterable) or hasattr(source, "__getitem__") or hasattr(source, "to_batches"):
        return None
    return "Give a list, a table, a dataset or a generator."


def _is_formatted_as_a_table(dataset: Any) -> bool:
    """Returns whether the dataset has a format under which each of its items is a table of one row."""
    formatting = getattr(dataset, "_formatting", None)  # where an IterableDataset keeps it
    name = formatting.format_type if formatting else getattr(dataset, "format", {}).get("type")
    return name in ("pandas", "arrow", "polars")


def _from_pandas(value: Any) -> Any:
    """Returns the value with the lists and the None that pandas turned into arrays and missing values."""
    if isinstance(value, np.ndarray):
        return _from_pandas(value.tolist()) if value.dtype == object else value.tolist()
    if isinstance(value, list):
        return [_from_pandas(each) for each in value]
    if isinstance(value, dict):
        return {name: _from_pandas(each) for name, each in value.items()}
    is_nan = isinstance(value, float) and math.isnan(value)
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value
