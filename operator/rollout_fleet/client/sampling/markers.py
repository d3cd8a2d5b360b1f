"""Tells a chat template's markers from ordinary tokens.

vLLM does not say which tokens are control tokens, and a tokenizer's own `special` flag misses some, such as
Qwen's </tool_response>. So a marker is known by its shape: a word in brackets of any kind, as in <|im_end|>,
</s> or [INST]. Learned tokens do not have that shape, since text is split where a word ends before they are
learned.
"""

import re
import unicodedata
from collections.abc import Iterable

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
"""How SentencePiece writes a space in a token's name."""
_ORDINARY = re.compile(
    r"<0x[0-9A-F]{2}>|</?(html|body|div|span|footer|iframe|h[1-6]|blockquote|ul|li|a|b|i|u|em|strong|sub|sup"
    r"|table|caption|thead|tbody|tfoot|tr|th|td)>"
)
"""These have the shape but are text: SentencePiece's single bytes, and the HTML tags that Gemma keeps whole.

<s>, <img> and <code> are left out, since they may be markers in other vocabularies.
"""


def markers_among(token_names: Iterable[str], text: str) -> list[str]:
    """Returns the markers that the text spells, among the tokens that were made of it."""
    names = dict.fromkeys(name.lstrip(_SPACE) for name in token_names)
    return [name for name in names if _has_shape_of_marker(name) and name in text]


def _has_shape_of_marker(name: str) -> bool:
    has_word = any(map(str.isalpha, name))
    return has_word and _is_bracket(name[0]) and _is_bracket(name[-1]) and not _ORDINARY.fullmatch(name)


def _is_bracket(character: str) -> bool:
    """Returns whether it is punctuation or a symbol. The vowel signs of Devanagari or Thai are neither."""
    return unicodedata.category(character)[0] in "PS"
