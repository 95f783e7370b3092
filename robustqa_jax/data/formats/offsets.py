"""Locates a label's text in its passage."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Iterator

from robustqa_jax.data.example import Span

# Thai, Lao, Tibetan, Burmese, Khmer, Chinese, Japanese and Korean don't delimit words with spaces.
_UNSPACED_RANGES = (
    "\u0e00-\u109f\u1780-\u17ff\u2e80-\ud7af\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003ffff"
)
_INSIDE_WORD = re.compile(rf"(?<=[^\W_{_UNSPACED_RANGES}])[^\W_{_UNSPACED_RANGES}]")
# Word processors substitute quotation marks and dashes, and Haystack exports `<` as `‹`.
_EQUIVALENT_CHARACTERS = {
    character: f"[{group}]"
    for group in ("'‘’", '"“”', "<‹", ">›", "-‐‑‒–—−")
    for character in group
}
_QUOTATION_MARKS = "\"'“”‘’„«»「」"
_MIN_SIMILARITY = 0.8
_MAX_COMPARED_CHARACTERS = 2000  # `SequenceMatcher` takes quadratic time.


def find_answer_span(
    context: str, text: str, start: int | None, end: int | None = None
) -> Span | None:
    """Returns the span of `context` that a label refers to, or None.

    Args:
        text: The label's text. Exact matches take precedence over fuzzy ones.
        start: The label's start offset. If None, the first whole-word match is returned.
        end: The label's end offset. `(start, end)` is returned if its text is similar to `text`
            and overlaps no better match.
    """
    if start is not None and context.startswith(text, start):
        return start, start + len(text)
    span = _find_match(context, text, start)
    if span is None:
        spans = (_find_match(context, variant, start) for variant in _list_variants(text.strip()))
        span = next(filter(None, spans), None)
    if start is None or end is None or (span and span[0] < end and start < span[1]):
        return span
    is_valid = start < end <= len(context) and _is_similar(context[start:end], text)
    is_converted_start = span and span[0] in _convert_offset(context, start)
    return (start, end) if is_valid and not is_converted_start else span


def find_exact_word_match(context: str, text: str) -> Span | None:
    """Returns the first occurrence of `text` that neither starts nor ends inside a word."""
    return next(_filter_whole_words(context, _find_exact_matches(context, text.strip())), None)


def _list_variants(text: str) -> list[str]:
    """Reverts the changes that a user or a spreadsheet commonly makes to a copied answer."""
    unquoted_text = text.strip(_QUOTATION_MARKS)
    variants = (
        unquoted_text,
        unquoted_text.rstrip(_QUOTATION_MARKS + ".,;:!?。"),
        re.sub(r"(?<=\d)(?:\.0+|(\.\d*[1-9])0+)(?=%$)", r"\1", text),  # Typed as `12.5%`.
        re.sub(r"^(\d\d?)-([A-Z][a-z]{2})$", r"\1 \2", text),  # Typed as `3 May`.
    )
    return [variant for variant in dict.fromkeys(variants) if variant.strip() and variant != text]


def _find_match(context: str, text: str, start: int | None) -> Span | None:
    if start is None:
        return find_exact_word_match(context, text) or min(
            _find_fuzzy_matches(context, text), default=None
        )
    offsets = list(_convert_offset(context, start))
    indent = len(text) - len(text.lstrip())  # `start` may point past leading whitespace.
    for variant, shift in ((text, 0), (text, indent), (text.strip(), 0)):
        for offset in (offset - shift for offset in offsets if offset >= shift):
            if context.startswith(variant, offset):
                return offset, offset + len(variant)
    if matches_at_start := _find_fuzzy_matches(context, text, offsets):
        return matches_at_start[0]
    for variant in (text, text.strip()):
        nearest_offsets = (
            context.rfind(variant, 0, start + len(variant)),
            context.find(variant, start),
        )
        if spans := [(offset, offset + len(variant)) for offset in nearest_offsets if offset >= 0]:
            return min(spans, key=lambda span: abs(span[0] - start))
    fuzzy_matches = _find_fuzzy_matches(context, text)
    return min(fuzzy_matches, key=lambda span: abs(span[0] - start), default=None)


def _convert_offset(context: str, offset: int) -> Iterator[int]:
    """Yields the code point offset under each convention in which `offset` may be counted."""
    yield offset
    if context.isascii() and "\r" not in context:
        return
    yield _decode_offset(context, 2 * offset, "utf-16-le")
    yield _expand_crlf_offset(context, offset)
    # Browsers count UTF-16 units and normalize line breaks.
    normalized_context = context.replace("\r\n", "\n")
    yield _expand_crlf_offset(context, _decode_offset(normalized_context, 2 * offset, "utf-16-le"))
    yield _decode_offset(context, offset, "utf-8")


def _decode_offset(context: str, byte_offset: int, encoding: str) -> int:
    return len(context[:byte_offset].encode(encoding)[:byte_offset].decode(encoding, "ignore"))


def _expand_crlf_offset(context: str, offset: int) -> int:
    """Converts an offset in which CRLF counts as one character."""
    for line_break in re.finditer("\r\n", context):
        if line_break.start() >= offset:
            break
        offset += 1
    return offset


def _find_exact_matches(context: str, text: str) -> Iterator[Span]:
    offset = -1
    while (offset := context.find(text, offset + 1)) >= 0:
        yield offset, offset + len(text)


def _compile_fuzzy_patterns(text: str) -> Iterator[re.Pattern[str]]:
    for form in dict.fromkeys(unicodedata.normalize(name, text) for name in ("NFC", "NFD")):
        tokens = re.findall(r"\w+|\S", form)
        patterns = (_EQUIVALENT_CHARACTERS.get(token) or re.escape(token) for token in tokens)
        yield re.compile(r"\s*".join(patterns), re.IGNORECASE)


def _find_fuzzy_matches(context: str, text: str, offsets: list[int] | None = None) -> list[Span]:
    """Returns whole-word matches, ignoring case, whitespace, composition and typography.

    With `offsets`, only matches that start at one of them are returned.
    """
    spans = (
        match.span()
        for pattern in _compile_fuzzy_patterns(text)
        for match in (
            pattern.finditer(context)
            if offsets is None
            else (pattern.match(context, offset) for offset in offsets)
        )
        if match
    )
    return list(_filter_whole_words(context, spans))


def _filter_whole_words(context: str, spans: Iterable[Span]) -> Iterator[Span]:
    return (
        span for span in spans if not any(_INSIDE_WORD.match(context, offset) for offset in span)
    )


def _is_similar(first: str, second: str) -> bool:
    first, second = (re.sub(r"[\W_]+", "", text).casefold() for text in (first, second))
    if first == second or max(len(first), len(second)) > _MAX_COMPARED_CHARACTERS:
        return first == second != ""
    return difflib.SequenceMatcher(None, first, second, autojunk=False).ratio() >= _MIN_SIMILARITY
