import math
import os
import subprocess
import sys
from unittest import mock

import nltk
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from robustqa_jax.data import wordnet
from robustqa_jax.data.eda import OPERATIONS, TARGETS, augment, parse_operations, require_wordnet
from robustqa_jax.data.example import Example, get_original_id, hash_passage
from robustqa_jax.data.formats.readers import read_examples
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.errors import UserError
from tests.conftest import ROOT

NLTK_DATA = ROOT.parent / "shared" / "nltk_data"
SYNONYMS = {"quick": ["speedy"], "red": ["ruby", "blood red"], "barn": ["shed"], "the": ["thee"]}


def get_synonyms(word):
    return SYNONYMS.get(word, [])


def build_example(context, *answers, question="Where is the red barn?", id="q"):
    spans = tuple((context.index(text), context.index(text) + len(text)) for text in answers)
    return Example(id, "domain", question, context, answers, spans)


def augment_once(original, *operations, **options):
    (copy,) = augment([original], operations=operations, thesaurus=get_synonyms, **options)
    return copy


def get_span_texts(example):
    return [example.context[start:end] for start, end in example.spans]


VAN = build_example("The quick van left Dock 4-B at 6:05.", "Dock 4-B")


@pytest.fixture(autouse=True)
def nltk_download(monkeypatch):
    """Mocks NLTK's downloader, which fails by default."""
    download = mock.Mock(side_effect=ValueError("offline"))
    monkeypatch.setattr(nltk, "download", download)
    wordnet.load_wordnet.cache_clear()
    yield download
    wordnet.load_wordnet.cache_clear()


@pytest.fixture
def absent_wordnet(monkeypatch):
    reader = mock.Mock(**{"ensure_loaded.side_effect": LookupError})
    monkeypatch.setattr(nltk.corpus, "wordnet", reader)
    return reader


@st.composite
def generate_examples(draw):
    fragments = ["quick", "Red", "barn", "the", "İpek", "6:05", "南京", "🍵", "it's", *"    \n.,(-"]
    context = "".join(draw(st.lists(st.sampled_from(fragments), min_size=1, max_size=40)))
    offset_pairs = st.lists(st.integers(0, len(context)), min_size=2, max_size=2, unique=True)
    spans = tuple(tuple(sorted(pair)) for pair in draw(st.lists(offset_pairs, max_size=3)))
    return Example(
        "q", "d", "Red barn?", context, tuple(context[start:end] for start, end in spans), spans
    )


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    generate_examples(),
    st.lists(st.sampled_from(OPERATIONS), min_size=1),
    st.fixed_dictionaries(
        {
            "alpha": st.sampled_from([0.1, 0.5, 1]),
            "target": st.sampled_from(TARGETS),
            "normalize": st.booleans(),
            "seed": st.integers(),
        }
    ),
)
def test_spans_keep_their_text(original, operations, options):
    copy = augment_once(original, *operations, **options)
    assert get_span_texts(copy) == list(original.answers) == list(copy.answers)
    assert copy.context.count("6:05") == original.context.count("6:05")
    assert bool(copy.context.strip()) == bool(original.context.strip())


def test_synonym_shifts_the_span_and_preserves_other_text():
    copy = augment_once(VAN, "synonym")
    assert copy.context == "The speedy van left Dock 4-B at 6:05."
    assert copy.spans == ((20, 28),)


def test_span_keeps_its_occurrence():
    original = Example("q", "d", "Who?", "Ana met quick Ana.", ("Ana",), ((14, 17),))
    assert augment_once(original, "synonym").spans == ((15, 18),)


@pytest.mark.parametrize(
    ("operation", "context", "expected"),
    [
        ("synonym", "Quick, the (barn)!", "Speedy, the (shed)!"),
        ("swap", "The cat,  and 2 dogs.", "The dogs,  and 2 cat."),
        ("delete", "The old van isn't at\r\ngate 9, or two miles.", "The isn't at\r\n9, or two."),
    ],
)
def test_stop_words_numbers_and_punctuation_are_preserved(operation, context, expected):
    assert augment_once(build_example(context), operation, alpha=1).context == expected


def test_insertion_uses_every_offset_outside_the_answer():
    original = build_example("A quick Dock 4-B trip", "Dock 4-B")
    copies = augment([original], operations=["insert"], copies=50, thesaurus=get_synonyms)
    assert {copy.context.split().index("speedy") for copy in copies} == {0, 1, 2, 4}


def test_alpha_is_the_fraction_of_words_edited():
    original = build_example("quick " * 100)
    assert augment_once(original, "synonym", alpha=0.3).context.count("speedy") == 30
    assert augment_once(original, "insert", alpha=0.3).context.count("speedy") == 30
    assert augment_once(original, "delete", alpha=0.3).context.count("quick") == 70
    assert augment_once(original, *OPERATIONS, alpha=0).context == original.context


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("text", ["", "Why?", "42 %", "南京"])
def test_text_without_editable_words_is_kept_and_reported(text, operation, caplog):
    copy = augment_once(build_example(text, question=text), operation, alpha=1, target="both")
    assert (copy.context, copy.question) == (text, text)
    assert "1 of 1" in caplog.text


def test_mixed_draws_among_the_operations_that_change_the_text():
    copies = augment([build_example("cats cats dogs")], copies=60, thesaurus=get_synonyms)
    swapped, deleted = {"dogs cats cats", "cats dogs cats"}, {"cats dogs", "cats cats"}
    assert {copy.context for copy in copies} == swapped | deleted


@pytest.mark.parametrize("target", TARGETS)
def test_only_the_target_changes(target):
    copy = augment_once(VAN, "delete", target=target)
    assert (copy.context == VAN.context) == (target == "question")
    assert (copy.question == VAN.question) == (target == "context")


def test_normalize_preserves_the_answer_and_numbers():
    original = build_example(
        "İpek, Mr. O'Neil's van (Dock 4-B) left at 6:05.", "O'Neil", "Dock 4-B"
    )
    copy = augment_once(original, "swap", alpha=0, normalize=True)
    assert copy.context == "i\u0307pek mr O'Neil s van Dock 4-B left at 6:05"


def test_ids_are_new_even_when_the_data_contains_earlier_copies():
    data = [VAN, VAN, augment_once(VAN, "swap")]
    ids = {copy.id for copy in augment(data, operations=["swap"], copies=3)}
    assert len(ids - {original.id for original in data}) == 9


def test_copies_identify_their_original_after_a_round_trip(tmp_path):
    copy = augment_once(VAN, "delete", alpha=1, normalize=True)
    second_copy = augment_once(copy, "swap")
    write_squad([copy, second_copy], tmp_path / "copies.json")
    restored = list(read_examples(tmp_path / "copies.json"))
    assert [example.original_passage_hash for example in restored] == [
        hash_passage(VAN.context)
    ] * 2
    assert [get_original_id(example.id) for example in (VAN, *restored)] == [VAN.id] * 3


def test_copies_depend_on_the_seed_and_not_on_other_questions():
    def augment_contexts(data, seed):
        return [copy.context for copy in augment(data, copies=8, seed=seed, thesaurus=get_synonyms)]

    assert augment_contexts([build_example("red barn", id="other"), VAN], 0)[
        8:
    ] == augment_contexts([VAN], 0)
    assert augment_contexts([VAN], 1) != augment_contexts([VAN], 0)


def test_output_is_independent_of_the_hash_seed():
    script = f"""
from types import SimpleNamespace as Stub
from robustqa_jax.data import eda, wordnet
from robustqa_jax.data.example import Example
sense = Stub(lemma_names=lambda: ["fast", "swift", "rapid", "brisk"])
wordnet.load_wordnet = lambda: Stub(synsets=lambda word: [sense])
print(eda.augment([{VAN!r}], copies=20))
"""
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    )
    assert b"brisk" in first
    assert first == second


def test_operations_are_parsed():
    assert parse_operations("mixed") == OPERATIONS
    assert parse_operations("Delete + synonym") == ("synonym", "delete")
    for text, invalid_name in [
        ("swap+shuffle", "'shuffle'"),
        ("", "''"),
        ("swap+mixed", "'mixed'"),
    ]:
        with pytest.raises(UserError, match=invalid_name):
            parse_operations(text)


@pytest.mark.parametrize(
    ("name", "value"),
    [("alpha", 1.5), ("alpha", math.nan), ("copies", -1), ("copies", 10**9), ("target", "answer")],
)
def test_invalid_setting_is_named(name, value):
    with pytest.raises(UserError, match=name):
        augment([VAN], **{name: value})


def test_only_synonym_and_insert_need_wordnet(absent_wordnet, nltk_download):
    assert augment([VAN], operations=["swap", "delete"])[0].context != VAN.context
    nltk_download.assert_not_called()
    with pytest.raises(UserError, match="python -m nltk.downloader wordnet"):
        require_wordnet(["insert"])


def test_wordnet_is_downloaded_on_first_use(absent_wordnet, nltk_download):
    absent_wordnet.ensure_loaded.side_effect = [LookupError, None]
    nltk_download.side_effect = None
    require_wordnet(["synonym"])
    require_wordnet(["synonym"])
    assert [call.args for call in nltk_download.call_args_list] == [("wordnet",)]


@pytest.mark.skipif(not NLTK_DATA.exists(), reason="needs WordNet in ../shared/nltk_data")
def test_real_wordnet(monkeypatch):
    monkeypatch.setattr(nltk.data, "path", [str(NLTK_DATA)])
    assert {"automobile", "cable car"} <= set(wordnet.get_synonyms("car"))
    assert "car" not in wordnet.get_synonyms("car")
    assert wordnet.get_synonyms("南京") == ()
    for copy in augment([VAN], operations=["synonym", "insert"], copies=10):
        assert copy.context != VAN.context
        assert get_span_texts(copy) == ["Dock 4-B"]
