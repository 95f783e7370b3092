import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import robustqa_jax
from robustqa_jax.data.dataset import load_dataset
from robustqa_jax.data.example import Example
from robustqa_jax.data.formats.writers import write_squad
from robustqa_jax.data.windows import WindowConfig
from robustqa_jax.inference.decoding import DecodeConfig, find_best_spans, get_window_logits
from robustqa_jax.inference.predictor import TokenizedExamples, predict_spans
from robustqa_jax.inference.rereading import reread_excerpts
from tests.conftest import SAMPLE, build_config, read_jsonl

DATA = load_dataset(SAMPLE)
# The sample's passages span several of these windows.
SHORT_WINDOWS = {"windows.length": 40, "windows.overlap": 8, "windows.question_tokens": 20}


def tokenize_number_passages(tokenizer, sizes, window_config):
    """Questions on passages "1 2 3 …", where every number is one token."""
    passages = (" ".join(map(str, range(1, size + 1))) for size in sizes)
    examples = [Example(str(index), "d", "Which?", text) for index, text in enumerate(passages)]
    return TokenizedExamples.from_examples(examples, tokenizer, window_config)


def make_fixed_model(tokenizer, scores):
    """A model that gives the numbers in `scores` those logits, and all other tokens -10."""

    def compute_logits(windows):
        logits = np.full((len(windows.tokens), 2), -10, np.float32)
        for number, score in scores.items():
            logits[windows.tokens == tokenizer.encode([str(number)])[0].ids[0]] = score
        return logits

    return compute_logits


def test_candidates_of_two_windows_are_joined_in_one_excerpt(real_tokenizer):
    tokenized = tokenize_number_passages(real_tokenizer, [300], WindowConfig(128, 32, 8))
    first = make_fixed_model(real_tokenizer, {10: 5, 250: 4, 120: 3})(tokenized.windows)
    excerpt_tokens = []

    def compute_logits(windows):
        excerpt_tokens.append(windows.tokens.tolist())
        return make_fixed_model(real_tokenizer, {10: 0, 250: 6})(windows)

    decoding = DecodeConfig(reread_tokens=80)
    (two_pass,) = predict_spans(tokenized, decoding, lambda *_: first, compute_logits, top_k=3)
    (single_pass,) = predict_spans(tokenized, DecodeConfig(), lambda *_: first, compute_logits)
    text = " ".join(map(str, [*range(1, 31), *range(230, 271)]))  # 120 does not fit.
    standalone = TokenizedExamples.from_examples(
        [Example("q", "d", "Which?", text)], real_tokenizer, WindowConfig()
    )
    assert excerpt_tokens == [standalone.windows.tokens.tolist()]
    assert single_pass.spans[0].answer == "10"
    assert [answer.answer for answer in two_pass.spans] == ["250", "120", "10"]


@given(
    seed=st.integers(0, 10**6),
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=4),
    max_tokens=st.integers(0, 90),
)
def test_rereading_preserves_probability_outside_and_within_excerpts(
    real_tokenizer, seed, sizes, max_tokens
):
    rng = np.random.default_rng(seed)
    tokenized = tokenize_number_passages(real_tokenizer, sizes, WindowConfig(64, 16, 8))
    windows, excerpt_tokens = tokenized.windows, {}
    first = rng.normal(size=(len(windows.tokens), 2)).astype("f4")

    def compute_logits(excerpts):
        assert excerpts.sizes.max() <= 64 and excerpts.passage_size.max() <= max_tokens
        window_slices = np.split(excerpts.tokens, excerpts.starts[1:])
        excerpt_tokens.update(
            zip(
                excerpts.example_indices,
                (window_tokens[4:-1] for window_tokens in window_slices),
                strict=True,
            )
        )
        return rng.normal(size=(len(excerpts.tokens), 2)).astype("f4")

    original = first.copy()
    candidates = {}
    for index, size in enumerate(sizes):
        window_slices = [
            get_window_logits(windows, window, first) for window in windows.get_window_range(index)
        ]
        if len(window_slices) > 1:
            candidates[index] = find_best_spans(window_slices, size, DecodeConfig(1, 3), 200)
    second = reread_excerpts(windows, first, candidates, max_tokens, compute_logits)
    np.testing.assert_array_equal(first, original)  # Callers cache these logits.
    example_of_token = np.repeat(windows.example_indices, windows.sizes)
    for index, size in enumerate(sizes):
        if max_tokens >= 6:  # Below that, the best span may not fit.
            assert (index in excerpt_tokens) == (size > 59)  # One window fits 59 tokens.
        copies = [
            (example_of_token == index) & (windows.tokens == token)
            for token in excerpt_tokens.get(index, [])
        ]
        before, after = (
            sum(np.exp(logits[mask].max(axis=0)) for mask in copies) for logits in (first, second)
        )
        assert after == pytest.approx(before, rel=1e-4)
        outside_mask = (example_of_token == index) & ~np.isin(
            windows.tokens, excerpt_tokens.get(index, [])
        )
        np.testing.assert_array_equal(second[outside_mask], first[outside_mask])


def test_a_reader_equals_two_passes_of_pytorch(tiny_model):
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(tiny_model).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    settings = SHORT_WINDOWS | {"model.dtype": "float32", "decode.max_answer_tokens": 1}
    single_pass_reader = robustqa_jax.load(tiny_model, settings)
    two_pass_reader = robustqa_jax.load(tiny_model, settings | {"decode.reread_tokens": 16})
    changed_count = 0
    for example in DATA.val[::3]:
        passage = tokenizer(example.context, add_special_tokens=False, return_offsets_mapping=True)
        prefix, ids = tokenizer(example.question)["input_ids"], np.array(passage["input_ids"])

        def compute_logits(ids, prefix=prefix):
            with torch.no_grad():
                output = model(torch.tensor([[*prefix, *ids, tokenizer.sep_token_id]]))
            return torch.stack([output.start_logits, output.end_logits])[:, 0, len(prefix) : -1]

        capacity = 40 - len(prefix) - 1
        starts = range(0, len(ids) - 8, capacity - 8)
        logits = torch.full((len(starts), 2, len(ids)), -torch.inf)
        for window, first in zip(logits, starts, strict=True):
            window[:, first : first + capacity] = compute_logits(ids[first : first + capacity])
        selected_positions = set()
        for position in logits.sum(1).amax(0).argsort(descending=True).tolist():
            neighborhood = set(range(position - 4, position + 5)) & set(range(len(ids)))
            if position not in selected_positions and len(selected_positions | neighborhood) > 16:
                break
            selected_positions |= set() if position in selected_positions else neighborhood
        if len(starts) > 1:
            selected_positions = sorted(selected_positions)
            first_pass = logits.amax(0)[:, selected_positions]
            mean = (first_pass + compute_logits(ids[selected_positions])) / 2
            logits[..., selected_positions] += mean.log_softmax(1) - first_pass.log_softmax(1)
        best = [passage["offset_mapping"][index] for index in logits.sum(1).amax(0).topk(5).indices]
        single_pass_spans, two_pass_spans = (
            get_character_spans(reader.answer(example.question, example.context, 5))
            for reader in (single_pass_reader, two_pass_reader)
        )
        assert two_pass_spans == best
        changed_count += single_pass_spans != best
    assert changed_count


def get_character_spans(answers):
    return [(answer.start, answer.end) for answer in answers]


def predict_character_spans(model, examples, settings):
    reader = robustqa_jax.load(model, settings)
    return get_character_spans(
        reader.answer(
            [example.question for example in examples], [example.context for example in examples]
        )
    )


def test_run_uses_and_saves_rereading_but_not_for_its_before_score(tiny_overrides, tmp_path):
    reader_settings = SHORT_WINDOWS | {"model.dtype": "float32", "decode.max_answer_tokens": 4}
    settings = (
        tiny_overrides
        | reader_settings
        | {"decode.reread_tokens": 24, "decode.expected_f1_spans": 8}
    )
    robustqa_jax.train(build_config("reptile", settings), tmp_path)
    after, before = (
        [
            (row["start"], row["end"])
            for row in read_jsonl(tmp_path / "predictions" / f"{name}.jsonl")
        ]
        for name in ("val", "val_before")
    )
    assert after == predict_character_spans(tmp_path, DATA.val, reader_settings)
    assert after != predict_character_spans(
        tmp_path, DATA.val, reader_settings | {"decode.reread_tokens": 0}
    )
    assert before == predict_character_spans(
        tiny_overrides["model.name"], DATA.val, reader_settings
    )
    assert before != predict_character_spans(
        tiny_overrides["model.name"], DATA.val, reader_settings | {"decode.expected_f1_spans": 8}
    )


@pytest.mark.parametrize("reread_tokens", [0, 24])
def test_adapt_keeps_rereading_only_if_it_improves_f1(tiny_overrides, tmp_path, reread_tokens):
    """The labels are the starting model's own answers, after one pass or after two."""
    reader_settings = SHORT_WINDOWS | {"model.dtype": "float32", "decode.max_answer_tokens": 4}
    questions = [*DATA.train, *DATA.val]
    labels = predict_character_spans(
        tiny_overrides["model.name"],
        questions,
        reader_settings | {"decode.reread_tokens": reread_tokens},
    )
    examples = [
        Example(
            example.id,
            "d",
            example.question,
            example.context,
            (example.context[slice(*span)],),
            (span,),
        )
        for example, span in zip(questions, labels, strict=True)
    ]
    write_squad(examples, tmp_path / "labels.json")
    settings = {
        "data.target": tmp_path / "labels.json",
        "decode.reread_tokens": 24,
        "decode.fit_length_penalty": False,
        "adapt.learners": "reptile",
        "adapt.lengths": 1,
    }
    results = robustqa_jax.train(
        build_config("adapt", tiny_overrides | reader_settings | settings), tmp_path / "run"
    )
    assert results["adapt"]["winner"] == ("rereading alone" if reread_tokens else "no adaptation")
    assert results["em"] == 100
    assert predict_character_spans(tmp_path / "run", questions, reader_settings) == labels


def test_model_saved_without_reread_tokens_uses_one_pass(tiny_overrides, tmp_path):
    robustqa_jax.train(build_config("reptile", tiny_overrides), tmp_path)
    path = tmp_path / "model" / "config.json"
    config = json.loads(path.read_text())
    del config["robustqa"]["decode.reread_tokens"]
    path.write_text(json.dumps(config))
    assert robustqa_jax.load(tmp_path).decoding.reread_tokens == 0
