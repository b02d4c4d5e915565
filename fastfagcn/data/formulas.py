"""Keeps spreadsheets from running a text cell as a formula: an apostrophe in front marks it as text.

Text that already has apostrophes there gains one more, so that `unescape` always restores the original.
"""

import pyarrow as pa
import pyarrow.compute as pc

_FORMULA = r"['\s]*[=+\-@]"
_NEGATIVE_NUMBER = r"^-(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"


def escape(texts: pa.Array) -> pa.Array:
    risky = pc.and_not(
        pc.match_substring_regex(texts, f"^{_FORMULA}"), pc.match_substring_regex(texts, _NEGATIVE_NUMBER)
    )
    return pc.if_else(risky, pc.utf8_replace_slice(texts, 0, 0, "'"), texts)


def unescape(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, f"^'({_FORMULA})", r"\1", max_replacements=1)
