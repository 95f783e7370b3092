"""F1 and exact match as the official SQuAD 2.0 script defines them, from 0 to 100."""

import collections
import functools
import re
import statistics
import string
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from robustqa_jax.data.example import Example
from robustqa_jax.errors import UserError

# The keys that `score_predictions` adds if any scored question is unanswerable.
ABSTENTION_KEYS = ("has_answer", "no_answer", "abstention_rate")
_PUNCTUATION = re.compile(f"[{re.escape(string.punctuation)}]")
_ARTICLES = re.compile(r"\b(a|an|the)\b")


class _QuestionScore(NamedTuple):
    f1: float
    em: float
    is_answerable: bool
    has_abstained: bool


def compute_f1_em(prediction: str, answers: Sequence[str]) -> tuple[float, float]:
    """Returns the best F1 and EM over `answers`. With no answers, only "" is correct."""
    return _compute_f1_em(prediction, tuple(answers))


# Successive evaluations and the runs of a sweep repeat most of their predictions.
@functools.lru_cache(maxsize=1 << 16)
def _compute_f1_em(prediction: str, answers: tuple[str, ...]) -> tuple[float, float]:
    predicted = _tokenize_answer(prediction)
    references = [words for answer in set(answers) if (words := _tokenize_answer(answer))] or [[]]
    if predicted in references:
        return 100.0, 100.0
    return max(_compute_f1(predicted, reference) for reference in references), 0.0


def _tokenize_answer(text: str) -> list[str]:
    """Returns the lower-case words, without ASCII punctuation and articles."""
    return _ARTICLES.sub(" ", _PUNCTUATION.sub("", text.lower())).split()


def _compute_f1(predicted: list[str], reference: list[str]) -> float:
    shared_count = (collections.Counter(predicted) & collections.Counter(reference)).total()
    return 200 * shared_count / (len(predicted) + len(reference))


def score_predictions(
    examples: Iterable[Example], predictions: Mapping[str, str]
) -> dict[str, Any]:
    """Scores every labelled question, pooled and per domain. A missing prediction scores 0.

    The result also counts `missing` predictions, predictions with an `unknown` id, `repeated` ids
    among the examples, and `unlabelled` questions, which can't be scored. The result, and each
    domain, has `ABSTENTION_KEYS` if any of its scored questions is unanswerable.
    """
    scores = collections.defaultdict(list)
    id_counts: collections.Counter[str] = collections.Counter()
    missing_count = unlabelled_count = 0
    for example in examples:
        id_counts[example.id] += 1
        if not example.labelled:
            unlabelled_count += 1
            continue
        text = predictions.get(example.id)
        missing_count += text is None
        f1, em = (0.0, 0.0) if text is None else compute_f1_em(text, example.answers)
        has_abstained = text is not None and is_abstention(text)
        scores[example.domain].append(_QuestionScore(f1, em, bool(example.answers), has_abstained))
    if not scores:
        raise UserError(
            "The data has no answers to score against. If a column has them, pass "
            "--columns=answer=NAME; if no question has one, mark them with is_impossible."
        )
    domains = {name: _summarize_scores(rows) for name, rows in sorted(scores.items())}
    return _summarize_scores([row for rows in scores.values() for row in rows]) | {
        "macro_f1": statistics.fmean(domain["f1"] for domain in domains.values()),
        "domains": domains,
        "missing": missing_count,
        "unknown": sum(question_id not in id_counts for question_id in predictions),
        "repeated": id_counts.total() - len(id_counts),
        "unlabelled": unlabelled_count,
    }


def is_abstention(prediction: str) -> bool:
    return not prediction.strip()


def _summarize_scores(rows: Sequence[_QuestionScore]) -> dict[str, Any]:
    summary = _average_scores(rows)
    if unanswerable := [row for row in rows if not row.is_answerable]:
        summary["has_answer"] = _average_scores([row for row in rows if row.is_answerable])
        summary["no_answer"] = _average_scores(unanswerable)
        summary["abstention_rate"] = statistics.fmean(row.has_abstained for row in rows)
    return summary


def _average_scores(rows: Sequence[_QuestionScore]) -> dict[str, Any]:
    """`f1` and `em` are None if `rows` is empty."""
    return {
        "f1": statistics.fmean([row.f1 for row in rows]) if rows else None,
        "em": statistics.fmean([row.em for row in rows]) if rows else None,
        "questions": len(rows),
    }
