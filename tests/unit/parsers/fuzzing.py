"""Gives a parser damaged copies of a sound document."""

import json
from contextlib import suppress

from hypothesis import given, settings

from tests.support.mutations import odd_documents, spliced

REFUSED = object()


def outcome(parse, text, errors):
    """Returns what the parser makes of the text, or `REFUSED` if it raises one of `errors`."""
    try:
        return parse(text)
    except errors:
        return REFUSED


def fuzz(parse, document, errors):
    """Returns the parser's result for the sound document, which it must take.

    The parser is also given each odd value in each place of the document, and seeded damage to its bytes.
    For those it may raise only `errors`.
    """
    sound = json.dumps(document).encode()
    for text in odd_documents(document):
        outcome(parse, text, errors)

    @settings(max_examples=30)
    @given(spliced(sound))
    def with_damaged_bytes(text):
        outcome(parse, text, errors)

    with_damaged_bytes()
    return parse(sound)


def loaded(text):
    """Returns the JSON value of a text, for a parser that takes values and not bytes."""
    with suppress(RecursionError):
        return json.loads(text)
