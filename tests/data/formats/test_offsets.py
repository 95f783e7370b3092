import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robustqa_jax.data.diagnostics import DiagnosticKind, Diagnostics
from robustqa_jax.data.formats.offsets import find_answer_span
from robustqa_jax.data.formats.readers import convert_records_to_examples

seeded_settings = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def read_example(context, answer, start, diagnostics=None):
    record = {"context": context, "question": "?", "answer": answer, "answer_start": start}
    (example,) = convert_records_to_examples([record], "d", diagnostics)
    return example


@pytest.mark.parametrize(
    ("context", "text", "start", "expected", "kind"),
    [
        ("  Tolby mill opened in 1911.", "1911", 21, 23, DiagnosticKind.REPAIRED),
        ("Tea? 🍵🍵 Tea is at noon.", "Tea", 10, 8, DiagnosticKind.REPAIRED),
        ("Menu\r\nSoup\r\nPrice: 4 euros", "4 euros", 17, 19, DiagnosticKind.REPAIRED),
        ("Ana met Bo. Later Ana left.", "Ana", 17, 18, DiagnosticKind.REPAIRED),
        ("Ana met Bo. Later Ana left.", "Ana", 18, 18, None),
        ("Ana met Bo. Later Ana left.", "Ana", 9000, 18, DiagnosticKind.REPAIRED),
        ("In 1984 we had 8 goats.", "8", None, 15, DiagnosticKind.LOCATED),
        ("In 1984 we had 8 goats.", "8", -1, 15, DiagnosticKind.LOCATED),
        ("In 1984 we had 8 goats.", "8", 5, 5, None),
        ("小猫住在南京的书店里。", "南京", 4, 4, None),
        ("小猫住在南京的书店里。", "南京", None, 4, DiagnosticKind.LOCATED),
        ("PARIS or Paris", "Paris", None, 9, DiagnosticKind.LOCATED),
        # In the following cases, the nearest occurrence is the wrong one.
        ("Новую открыли в 1998, мост в 1998.", "1998", 29, 29, None),
        ("Новую открыли в 1998, мост тоже в 1998.", "1998", 29, 16, DiagnosticKind.REPAIRED),
        ("🍵🍵🍵 a a", "a", 7, 4, DiagnosticKind.REPAIRED),
        ("\r\n\r\n\r\na a", "a", 5, 8, DiagnosticKind.REPAIRED),
        ("🍵🍵🍵🍵\r\na a", "a", 9, 6, DiagnosticKind.REPAIRED),
    ],
)
def test_start_offset_is_repaired(context, text, start, expected, kind):
    diagnostics = Diagnostics()
    example = read_example(context, text, start, diagnostics)
    assert example.context == context
    assert example.answers == (text,)
    assert example.spans == ((expected, expected + len(text)),)
    assert list(diagnostics.entries) == ([kind] if kind else [])


@pytest.mark.parametrize(
    ("context", "text", "span_text", "accepted"),
    [
        ("İ PARISIAN in PARIS", "paris", "PARIS", "PARIS"),
        ("in New\r\nYork", " New York ", "New\r\nYork", "New\r\nYork"),
        ("It wasn’t bad.", "was n't bad .", "wasn’t bad.", "was n't bad ."),
        ("in 1914–1918 only", "1914-1918", "1914–1918", "1914-1918"),
        ("on Monday at six", "Monday.", "Monday", "Monday"),
        ("on Monday at six", '"monday".', "Monday", "Monday"),
        ("on Monday at six", "“Monday.”", "Monday", "“Monday.”"),
        ("with 12.5% tax", "12.50%", "12.5%", "12.50%"),
        ("since 3 May now", "3-May", "3 May", "3-May"),
        ("a Vec<u8> value", "Vec‹u8>", "Vec<u8>", "Vec‹u8>"),
        ("the Cafe\u0301 shut", "Caf\xe9", "Cafe\u0301", "Caf\xe9"),
    ],
)
@pytest.mark.parametrize("start", [None, 3])
def test_fuzzy_match_trains_without_changing_the_score(context, text, span_text, accepted, start):
    example = read_example(context, text, start)
    assert [context[first:end] for first, end in example.spans] == [span_text]
    assert example.answers == (accepted,)


def test_start_that_matches_except_for_case_is_kept():
    context = "See the Blue Ledger. The Blue Ledger is old."
    assert read_example(context, "The Blue Ledger", 4).spans == ((4, 19),)


@pytest.mark.parametrize(
    ("text", "start", "end", "expected"),
    [
        ("The oats seeds and raisins", 12, 40, (12, 40)),
        ("The oats seed and raisins", 12, 40, (12, 40)),
        ("raisins", 32, 39, (33, 40)),  # An overlapping exact match is preferred.
        ("Good value", 12, 40, (0, 10)),
        ("Something unrelated", 12, 40, None),
        ("The oats seeds and raisins", 12, 400, None),
    ],
)
def test_span_with_both_offsets_is_used_if_its_text_is_similar(text, start, end, expected):
    context = "Good value. The oats, seeds, and raisins were crisp."
    assert find_answer_span(context, text, start, end) == expected


@pytest.mark.parametrize("text", ["Oslo", "no"])
def test_unaligned_label_is_reported_and_scored(text):
    diagnostics = Diagnostics()
    example = read_example("We know Bergen.", text, None, diagnostics)
    assert (example.answers, example.spans) == ((text,), ())
    assert diagnostics[DiagnosticKind.UNALIGNED] == ["d, record 1"]


texts = st.lists(st.sampled_from(["ab", "a", " ", "🍵", "\r\n", "é"]), max_size=12).map("".join)


@seeded_settings
@given(texts, texts, st.booleans(), st.booleans())
def test_utf16_and_crlf_offsets_are_converted(prefix, suffix, utf16, crlf_as_one):
    counted_prefix = prefix.replace("\r\n", "\n") if crlf_as_one else prefix
    start = len(counted_prefix.encode("utf-16-le")) // 2 if utf16 else len(counted_prefix)
    assert find_answer_span(f"{prefix}XY{suffix}", "XY", start) == (len(prefix), len(prefix) + 2)


@seeded_settings
@given(st.text("ab ", max_size=20), st.text("ab", min_size=1, max_size=2), st.integers(0, 25))
def test_nearest_occurrence_equals_brute_force(context, text, start):
    offsets = [offset for offset in range(len(context)) if context.startswith(text, offset)]
    nearest = min(offsets, key=lambda offset: abs(offset - start), default=None)
    assert find_answer_span(context, text, start) == (
        None if nearest is None else (nearest, nearest + len(text))
    )
