"""Okapi BM25 ranking of a passage's windows against a question, with token ids as terms."""

from collections.abc import Sequence

import numpy as np

_K1, _B = 1.2, 0.75  # Term-frequency saturation and length normalization.


def rank_by_bm25(query: np.ndarray, documents: Sequence[np.ndarray]) -> np.ndarray:
    """The indices of `documents` in decreasing order of score; ties keep their order.

    Document frequencies are counted in `documents` alone.
    """
    terms, tokens = np.unique(query), np.concatenate(documents)
    lengths = np.array([len(document) for document in documents])
    matches = np.flatnonzero(np.isin(tokens, terms, kind="table"))
    document_indices = np.cumsum(lengths).searchsorted(matches, "right")
    frequencies = np.zeros((len(documents), len(terms)))
    np.add.at(frequencies, (document_indices, terms.searchsorted(tokens[matches])), 1)
    document_frequencies = np.count_nonzero(frequencies, axis=0)
    idf = np.log1p((len(documents) - document_frequencies + 0.5) / (document_frequencies + 0.5))
    saturation = _K1 * (1 - _B + _B * lengths / lengths.mean())[:, None]
    scores = (frequencies / (frequencies + saturation) * idf).sum(axis=1)
    return np.argsort(-scores, kind="stable")
