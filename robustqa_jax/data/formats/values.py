"""Parses the value of one field or cell. An invalid value raises `ValueError`."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from typing import Any

NO_OFFSET = -1  # As `answer_start`: an accepted answer that need not occur in the passage.

_BOOLEANS = dict.fromkeys(("true", "1", "yes", "y"), True) | dict.fromkeys(
    ("false", "0", "no", "n"), False
)
_MISSING_NUMBERS = ("", "-", "na", "n/a", "#n/a", "nan", "none", "null")
# An offset is an integer, so the separator in `1,234` and `1.234` groups thousands.
_INTEGER = re.compile(r"([-+]?(?:\d{1,3}(?:[,.'’\s]\d{3})+|\d+))(?:[.,]0{1,2})?")
_SCIENTIFIC_NUMBER = re.compile(r"\d([.,]\d+)?e\+?0?\d", re.IGNORECASE)
# A string, number or closing bracket, and the whitespace that separates it from a following item.
_LIST_ITEM = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\d.]++|[\]})])(\s++(?=['"\d{\[(-]|array\())?"""
)
_FILE_REFERENCE = re.compile(
    r"[a-z][a-z\d+-]*://\S+|/data/(upload|local-files)/.+|\S+\.(pdf|txt|docx?|html?|md|rtf)",
    re.IGNORECASE,
)


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)


def is_file_reference(value: Any) -> bool:
    """Returns whether `value` is a URL or a document's file name."""
    return isinstance(value, str) and bool(_FILE_REFERENCE.fullmatch(value.strip()))


def convert_to_text(value: Any) -> str:
    """Converts a scalar to text. Null and NaN become "", and 1911.0 becomes "1911"."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, list | tuple | Mapping):
        raise ValueError(f"expected text, not {value!r:.40}")
    if isinstance(value, float):
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return value.decode() if isinstance(value, bytes) else str(value)


def is_missing_number(value: Any) -> bool:
    return convert_to_text(value).strip().lower() in _MISSING_NUMBERS


def parse_offset(value: Any) -> int | None:
    """Returns None for a missing offset, and `NO_OFFSET` for a negative one."""
    if type(value) is int:
        return max(value, NO_OFFSET)
    text = convert_to_text(value).strip().replace("−", "-")
    if is_missing_number(text):
        return None
    if number := _INTEGER.fullmatch(text):
        return max(int(re.sub(r"[^-\d]", "", number[1])), NO_OFFSET)
    if _SCIENTIFIC_NUMBER.fullmatch(text):
        return round(float(text.replace(",", ".")))
    raise ValueError(f"the answer's offset is {text!r:.40}, not an integer")


def is_offset(value: Any) -> bool:
    """Returns whether `value` is an offset, a list of offsets, or missing."""
    offsets = parse_collection(value)
    try:
        for offset in offsets if is_list(offsets) else [offsets]:
            parse_offset(offset)
    except ValueError:
        return False
    return True


def parse_is_impossible(value: Any) -> bool | None:
    text = convert_to_text(value).strip().lower()
    if text and text not in _BOOLEANS:
        raise ValueError(f"is_impossible is {text!r:.40}, not true or false")
    return _BOOLEANS.get(text)


def parse_objects(value: Any) -> list[Mapping[str, Any]]:
    """Validates a list of mappings. Null is an empty list."""
    if value and not (is_list(value) and all(isinstance(item, Mapping) for item in value)):
        raise ValueError(f"expected a list of objects, not {value!r:.40}")
    return list(value or ())


def parse_collection(cell: Any, context: str = "") -> Any:
    """Parses a list or mapping that a cell stores as JSON or as a Python or NumPy repr.

    Any other value, and text that occurs in the passage `context`, is returned unchanged.
    """
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if not text.startswith(("[", "{", "(")) or (text in context and text != "[]"):
        return cell
    for parse in (json.loads, _parse_repr):
        try:
            if isinstance(value := parse(text), list | tuple | dict):
                return value
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


class _NumpyCallRemover(ast.NodeTransformer):
    """Replaces `array(x, dtype=...)` and `np.int64(x)` with `x`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        is_numpy = ast.unparse(node.func).partition(".")[0] in ("array", "np")
        return self.visit(node.args[0]) if is_numpy and node.args else node


def _parse_repr(text: str) -> Any:
    # NumPy omits the commas, and Python would concatenate the strings of `['a' 'b']`.
    source = _LIST_ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), text)
    with warnings.catch_warnings(action="ignore"):  # Invalid escape sequences.
        tree = ast.parse(source, mode="eval")
    return ast.literal_eval(_NumpyCallRemover().visit(tree))
