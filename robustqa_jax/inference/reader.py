"""`Reader`, the public interface for answering questions with a saved model."""

import concurrent.futures
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from robustqa_jax.config import LayeredConfig, validate_config
from robustqa_jax.data.example import Answer, Example
from robustqa_jax.data.formats.tables import MAX_CELL_CHARACTERS
from robustqa_jax.data.tokenizer import Tokenizer
from robustqa_jax.data.windows import WindowConfig, Windows, iterate_blocks
from robustqa_jax.errors import UserError
from robustqa_jax.inference.decoding import DecodeConfig
from robustqa_jax.inference.forward import ForwardPass
from robustqa_jax.inference.predictor import TokenizedExamples, predict_spans
from robustqa_jax.model import pretrained
from robustqa_jax.model.compute import select_compute_config
from robustqa_jax.model.encoder import cast_for_inference
from robustqa_jax.runtime import sharding
from robustqa_jax.runtime.progress import Progress

MAX_TOP_K = 1000


class Reader:
    """A model with the window and decoding settings that it was saved with.

    Args:
        model: A run directory, a model directory or a hub name.
        settings: Config fields to override, such as `{"decode.max_answer_tokens": 50}`.
    """

    def __init__(self, model: str | os.PathLike[str], settings: Mapping[str, Any] | None = None):
        layers = LayeredConfig().with_overrides(settings or {})
        loaded_model = pretrained.load_model(os.fspath(model))
        if not loaded_model.has_head:
            raise UserError(f"{model} has no span head. Train one first, with configs/baseline.py.")
        config = layers.resolve(loaded_model.settings)
        validate_config(config)
        loaded_model.architecture.check_length(config.windows.length)
        self.directory, self.saved_settings = loaded_model.directory, loaded_model.settings
        self.decoding = DecodeConfig.from_section(config.decode)
        self.compute = select_compute_config(
            loaded_model.architecture, config.model.dtype, config.device.fused_attention
        )
        self._window_config = WindowConfig(**config.windows)
        self._tokenizer = Tokenizer(loaded_model.directory)
        self._forward = ForwardPass(loaded_model.architecture, self.compute, config.windows.length)
        weights = cast_for_inference(loaded_model.weights, self.compute)
        self._weights = sharding.replicate(weights, sharding.get_global_mesh())

    @overload
    def answer(self, question: str, context: str) -> Answer: ...  # type: ignore[overload-overlap]
    @overload
    def answer(self, question: Sequence[str], context: Sequence[str]) -> list[Answer]: ...
    @overload
    def answer(self, question: Any, context: Any, top_k: int) -> list[Any]: ...

    def answer(self, question: Any, context: Any, top_k: int | None = None) -> Any:
        """Answers one question or a list. A single `question` or `context` is broadcast.

        With `top_k`, each result is a list of up to `top_k` answers, best first.
        """
        lengths = {len(argument) for argument in (question, context) if _is_sequence(argument)}
        if len(lengths) > 1:
            raise UserError(f"question has {len(question)} items, but context has {len(context)}.")
        columns = (
            argument if _is_sequence(argument) else [argument] * max(lengths or {1})
            for argument in (question, context)
        )
        examples = []
        for index, pair in enumerate(zip(*columns, strict=True)):
            for name, value in zip(("question", "context"), pair, strict=True):
                if not isinstance(value, str):
                    raise UserError(f"{name} {index} must be a str, not {type(value).__name__}.")
            examples.append(Example(str(index), "", pair[0], pair[1], labelled=False))
        results = [
            answers[0] if top_k is None else answers
            for _, answers in self.predict(examples, 1 if top_k is None else top_k)
        ]
        return results if lengths else results[0]

    def predict(
        self, examples: Iterable[Example], top_k: int = 1, progress: Progress | None = None
    ) -> Iterator[tuple[str, list[Answer]]]:
        """Yields the id and the best answers of each example, in input order."""
        if not 1 <= top_k <= MAX_TOP_K:
            raise UserError(f"top_k must be from 1 to {MAX_TOP_K}, not {top_k}.")
        run_model = functools.partial(self._forward.compute_logits, self._weights)

        def compute_logits(windows: Windows, indices: np.ndarray) -> np.ndarray:
            return run_model(windows, indices=indices, progress=progress)

        for tokenized in self._tokenize_blocks(examples):
            spans = predict_spans(tokenized, self.decoding, compute_logits, run_model, top_k=top_k)
            for example, prediction in zip(tokenized.examples, spans, strict=True):
                yield example.id, prediction.get_answers(self.decoding)

    def _tokenize_blocks(self, examples: Iterable[Example]) -> Iterator[TokenizedExamples]:
        """Tokenizes the next block in a thread while the caller processes the current one."""
        tokenize = functools.partial(
            TokenizedExamples.from_examples, tokenizer=self._tokenizer, config=self._window_config
        )
        blocks = iterate_blocks(map(_prepare_example, examples))
        current_block = tokenize(next(blocks, []))
        with concurrent.futures.ThreadPoolExecutor(1) as executor:
            for block in blocks:
                next_block = executor.submit(tokenize, block)
                yield current_block
                current_block = next_block.result()
        if current_block.examples:
            yield current_block


def _is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes)


def _prepare_example(example: Example) -> Example:
    """Checks the passage size, and drops the labels so that no targets are computed."""
    if len(example.context) > MAX_CELL_CHARACTERS:
        raise UserError(
            f"The passage of question {example.id} has {len(example.context):,} characters; "
            f"the limit is {MAX_CELL_CHARACTERS:,}."
        )
    return Example(example.id, example.domain, example.question, example.context, labelled=False)
