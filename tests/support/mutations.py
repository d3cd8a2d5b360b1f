"""Damaged JSON that stays close to a sound document, so that it gets past a parser's first checks."""

import json

from hypothesis import strategies as st

DEEP = b"[" * 20_000 + b"]" * 20_000
ODD_VALUES = (
    *(b"null", b"true", b"[]", b"{}", b"[[]]", b'{"a":{}}', DEEP, b"[" * 900 + b"]" * 900),
    *(b"-1", b"0", b"1", b"0.5", b"1e308", b"1e999", b"NaN", b"4294967296", b"9" * 400, b"9" * 4300),
    *(b'""', b'"."', b'"../x"', b'"/x"', b'"\\u0000"', b'"\\ud800"', b'"\xff"', b'"%b"' % (b"x" * 300)),
)
_HOLE = "<hole>"


def _with_a_hole(value):
    """Yields each way to put a hole in the place of one value, or in a new field."""
    yield _HOLE
    if isinstance(value, dict):
        yield value | {"unknown": _HOLE}
        for key, each in value.items():
            yield from (value | {key: changed} for changed in _with_a_hole(each))
    elif isinstance(value, list):
        for place, each in enumerate(value):
            yield from ([*value[:place], changed, *value[place + 1 :]] for changed in _with_a_hole(each))


def odd_documents(document):
    """Returns the document with each odd value in each place."""
    templates = (json.dumps(each).encode() for each in _with_a_hole(document))
    return [text.replace(f'"{_HOLE}"'.encode(), odd) for text in templates for odd in ODD_VALUES]


def spliced(data):
    """Returns a strategy for these bytes with a few of them replaced by any others."""
    return st.builds(
        lambda start, length, new: data[:start] + new + data[start + length :],
        st.integers(0, len(data)),
        st.integers(0, 8),
        st.binary(max_size=4),
    )
