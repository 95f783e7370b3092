"""Distillation: soft labels from a teacher model's answers to the training questions."""

from collections.abc import Sequence

import numpy as np

from robustqa_jax.data.dataset import compute_fingerprint
from robustqa_jax.data.example import Example
from robustqa_jax.data.windows import find_token_span
from robustqa_jax.inference.evaluator import load_or_compute_array
from robustqa_jax.inference.predictor import TokenizedExamples
from robustqa_jax.inference.reader import Reader
from robustqa_jax.model import pretrained
from robustqa_jax.runtime.progress import Progress
from robustqa_jax.storage import cache

_SPANS_PER_QUESTION = 20


class Teacher:
    """A reader with its own tokenizer and windows, whose answers are character spans.

    Attributes:
        fingerprint: Stored in `run.json`, so it depends only on the teacher's files.
    """

    def __init__(self, name: str, dtype: str, fused_attention: bool):
        settings = {"model.dtype": dtype, "device.fused_attention": fused_attention}
        self._reader = reader = Reader(name, settings | {"decode.abstain": False})
        self.fingerprint = [pretrained.hash_weights(reader.directory), reader.saved_settings]
        self._model_key = pretrained.hash_model(reader.directory), reader.compute, reader.decoding

    def compute_soft_labels(
        self, tokenized: TokenizedExamples, example_indices: np.ndarray
    ) -> np.ndarray:
        """Soft labels for the examples at `example_indices`, and zeros for the others."""
        examples = [tokenized.examples[index] for index in example_indices]
        key = cache.make_key(self._model_key, compute_fingerprint(examples))
        spans = np.zeros((len(tokenized.examples), _SPANS_PER_QUESTION, 3))
        spans[example_indices] = load_or_compute_array(
            "logits", key, lambda: self._predict_spans(examples)
        )
        return build_soft_labels(tokenized, spans)

    def _predict_spans(self, examples: Sequence[Example]) -> np.ndarray:
        spans = np.zeros((len(examples), _SPANS_PER_QUESTION, 3))
        with Progress("Running the teacher", "questions", len(examples)) as progress:
            predictions = self._reader.predict(examples, _SPANS_PER_QUESTION, progress)
            for row, (_, answers) in zip(spans, predictions, strict=True):
                row[: len(answers)] = [
                    (answer.start, answer.end, answer.score) for answer in answers
                ]
        return spans


def build_soft_labels(tokenized: TokenizedExamples, spans: np.ndarray) -> np.ndarray:
    """[example, span, (start, end, probability)] -> [token, (start, end)] probabilities.

    As with a hard label, the probability of a span outside a window goes to that window's [CLS].
    """
    windows = tokenized.windows
    soft_labels = np.zeros((len(windows.tokens), 2), np.float32)
    for window, index in enumerate(windows.example_indices):
        starts, ends, probabilities = spans[index].T
        if tokenized.examples[index].unanswerable or not probabilities.any():
            continue
        bounds = np.stack(find_token_span(tokenized.offsets[index], starts, ends))
        first, last = bounds = bounds - windows.passage_start[window]
        in_window = (first >= 0) & (first <= last) & (last < windows.passage_size[window])
        positions = np.where(in_window, bounds + windows.passage_offset[window], 0)
        token_indices = windows.starts[window] + positions
        np.add.at(soft_labels, (token_indices, [[0], [1]]), probabilities / probabilities.sum())
    return soft_labels
