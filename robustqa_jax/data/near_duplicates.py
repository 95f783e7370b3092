"""Groups near-duplicate passages in O(n log n) time for n words.

Two passages are linked by any of these conditions, and a group is a connected component:

- Their words are equal, apart from case, accents, punctuation and spacing.
- One is an EDA copy of the other, or both are copies of one passage.
- They share enough shingles, as edited copies and overlapping excerpts do. Shingles that many
  unrelated passages contain are boilerplate or a template, and do not count.
- One continues the other, as consecutive excerpts of a document do, at any shingle frequency.
"""

import collections
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from robustqa_jax.data.example import Example, get_original_id, hash_passage
from robustqa_jax.data.shingles import hash_words, normalize_text

MAX_SHINGLE_FREQUENCY = 5  # A shingle in more unrelated passages than this is boilerplate.
_SHINGLE_SIZE = 3
_MIN_SHARED_SHINGLES = 4
# An overlap is a fraction of the shorter passage's shingles.
_MIN_OVERLAP = 0.4
_MIN_OVERLAP_OF_SAME_LABEL = 0.2  # For passages with the same question and answers.
# Distinct sentences often share a common phrase, so a match of fewer shingles needs more overlap.
_MIN_LONG_MATCH = 25
_MIN_OVERLAP_OF_SHORT_MATCH = 0.9
_ANCHOR_BYTES = 24

type Link = tuple[int, int]


def group_passages(examples: Sequence[Example]) -> list[str]:
    """Returns each example's group key: the lexicographically first passage of its group.

    Originals precede EDA copies, so that adding copies changes no key. The result does not depend
    on the order of `examples`.
    """
    originals = {example.context for example in examples if not example.is_copy}
    passages = sorted(originals) + sorted({example.context for example in examples} - originals)
    if len(passages) < 2:
        return [example.context for example in examples]
    index_by_passage = {passage: index for index, passage in enumerate(passages)}
    passage_indices = [index_by_passage[example.context] for example in examples]
    examples_by_passage: list[list[Example]] = [[] for _ in passages]
    for example, index in zip(examples, passage_indices, strict=True):
        examples_by_passage[index].append(example)

    text_hashes: list[int] = []
    invariant_hashes: list[int] = []
    shingles = []
    for words in hash_words(passages):
        hashes, text_indices = words.hash_shingles(_SHINGLE_SIZE)
        shingles.append((hashes, (text_indices + len(text_hashes)).astype(np.int32)))
        text_hashes += words.hash_texts().tolist()
        invariant_hashes += words.hash_invariant_words().tolist()

    links = [*_link_equal_keys(enumerate(text_hashes))]
    links += _link_eda_copies(examples, passage_indices)
    label_links = _link_by_labels(examples_by_passage, invariant_hashes)
    clusters = np.array(_find_components(len(passages), [*links, *label_links]))

    @functools.cache
    def get_inner_words(index: int) -> bytes:
        """Drops the first and last words, because an excerpt may truncate them."""
        return b" ".join(normalize_text(passages[index]).split()[1:-1])

    links += _link_consecutive_excerpts(shingles, clusters, get_inner_words)
    links += _link_by_shingles(examples_by_passage, shingles, clusters, get_inner_words)
    groups = _find_components(len(passages), links)
    return [passages[groups[index]] for index in passage_indices]


def _link_equal_keys(items: Iterable[tuple[int, Hashable]]) -> Iterator[Link]:
    first_indices: dict[Hashable, int] = {}
    for index, key in items:
        if (first_index := first_indices.setdefault(key, index)) != index:
            yield first_index, index


def _link_eda_copies(examples: Sequence[Example], passage_indices: Sequence[int]) -> Iterator[Link]:
    """A copy has its original passage's hash, or after some exports only a derived id."""

    def get_origin_hash(example: Example) -> Hashable:
        return example.original_passage_hash or hash_passage(example.context)

    def get_origin_id(example: Example) -> Hashable:
        # Readers append #N to a repeated id. The answers distinguish equal ids of different files.
        return get_original_id(example.id).rsplit("#", 1)[0], example.answers

    copies_with_hash = [example for example in examples if example.original_passage_hash]
    copies_without_hash = [
        example for example in examples if example.is_copy and not example.original_passage_hash
    ]
    for copies, get_origin in (
        (copies_with_hash, get_origin_hash),
        (copies_without_hash, get_origin_id),
    ):
        if origins := set(map(get_origin, copies)):
            items = zip(passage_indices, map(get_origin, examples), strict=True)
            yield from _link_equal_keys(item for item in items if item[1] in origins)


def _link_by_labels(
    examples_by_passage: Sequence[Sequence[Example]], invariant_hashes: Sequence[int]
) -> Iterator[Link]:
    """Links a passage to one that has all of its labels, and the same numbers and function words.

    These links only define clusters of probable copies. A cluster counts once in a shingle's
    frequency, so that a passage with many copies is not classified as a template.
    """
    passage_by_label: dict[Hashable, int] = {}
    question_counts = np.array([len(examples) for examples in examples_by_passage])
    for index in np.argsort(-question_counts, kind="stable").tolist():
        label_passages = {
            passage_by_label.setdefault(
                hash((example.answers or example.question, invariant_hashes[index])), index
            )
            for example in examples_by_passage[index]
        }
        if len(label_passages) == 1 and index not in label_passages:
            yield label_passages.pop(), index


def _link_consecutive_excerpts(
    shingles: list[tuple[np.ndarray, np.ndarray]],
    clusters: np.ndarray,
    get_inner_words: Callable[[int], bytes],
) -> Iterator[Link]:
    """Links each passage to the first one that starts inside it and continues its text.

    Densely overlapping excerpts share only shingles that are as frequent as boilerplate. They form
    a chain, whereas a passage that starts with boilerplate continues many others.
    """

    def iterate_shingle_pairs() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yields hashes of adjacent shingles, their passages, and a mask of the anchors."""
        for hashes, indices in shingles:
            pair_hashes = hashes[:-_SHINGLE_SIZE] * 3 + hashes[_SHINGLE_SIZE:]
            indices = indices[:-_SHINGLE_SIZE]
            yield pair_hashes, indices, np.roll(_mark_run_starts(indices), 1)

    passage_by_anchor: dict[int, int] = {}
    for hashes, indices, is_anchor in iterate_shingle_pairs():
        passage_by_anchor.update(
            zip(hashes[is_anchor].tolist(), indices[is_anchor].tolist(), strict=True)
        )
    shift = 64 - 8 - len(passage_by_anchor).bit_length()
    prefix_filter = np.zeros(1 << 64 - shift, bool)
    prefix_filter[np.array(list(passage_by_anchor), np.uint64) >> shift] = True
    candidates: dict[int, list[int]] = collections.defaultdict(list)
    for hashes, indices, is_anchor in iterate_shingle_pairs():
        mask = prefix_filter[hashes >> shift] & ~is_anchor
        for key, index in zip(hashes[mask].tolist(), indices[mask].tolist(), strict=True):
            if (
                passage_by_anchor.get(key, index) != index
                and len(candidates[index]) < MAX_SHINGLE_FREQUENCY
            ):
                candidates[index].append(passage_by_anchor[key])

    predecessors = collections.defaultdict(list)
    for first, successor_indices in candidates.items():
        for second in successor_indices:
            outer, inner = get_inner_words(first), get_inner_words(second)
            overlap = _find_overlap(outer, inner)
            is_long = len(overlap.split()) >= _MIN_LONG_MATCH
            if is_long and len(overlap) >= _MIN_OVERLAP * min(len(outer), len(inner)):
                predecessors[second].append(first)
                break
    for second, predecessor_indices in predecessors.items():
        if len(set(clusters[predecessor_indices])) <= MAX_SHINGLE_FREQUENCY:
            yield from ((first, second) for first in predecessor_indices)


def _link_by_shingles(
    examples_by_passage: Sequence[Sequence[Example]],
    shingles: list[tuple[np.ndarray, np.ndarray]],
    clusters: np.ndarray,
    get_inner_words: Callable[[int], bytes],
) -> Iterator[Link]:
    def has_same_label(first: int, second: int) -> bool:
        return clusters[first] == clusters[second] and not {
            example.question for example in examples_by_passage[first]
        }.isdisjoint(example.question for example in examples_by_passage[second])

    for first, second, shared_count, overlap in _find_matches(shingles, clusters):
        is_similar = overlap >= _MIN_OVERLAP and (
            shared_count >= _MIN_LONG_MATCH
            or overlap >= _MIN_OVERLAP_OF_SHORT_MATCH
            or _find_overlap(get_inner_words(first), get_inner_words(second))
            or _find_overlap(get_inner_words(second), get_inner_words(first))
        )
        if is_similar or has_same_label(first, second):
            yield first, second


def _find_overlap(outer: bytes, inner: bytes) -> bytes:
    """Returns the shared text if `inner` starts inside `outer` and equals it until one ends."""
    start = outer.find(inner[:_ANCHOR_BYTES], 1)
    overlap = outer[start : start + len(inner)]
    return overlap if start > 0 and inner.startswith(overlap) else b""


def _find_matches(
    shingles: list[tuple[np.ndarray, np.ndarray]], clusters: np.ndarray
) -> Iterator[tuple[int, int, int, float]]:
    """Yields (first passage, second passage, shared shingle count, overlap) of similar passages.

    Args:
        shingles: Batches of (hashes, passage indices). It is emptied, to release its memory.
        clusters: Each passage's cluster.
    """
    passage_count = len(clusters)
    order = np.argsort(clusters, kind="stable")  # Makes each cluster's ranks consecutive.
    rank_by_passage, rank_clusters = np.argsort(order).astype(np.uint64), clusters[order]
    # An index entry packs a shingle's hash above a passage's rank, so that one sort builds it.
    rank_bits = passage_count.bit_length()
    entries = np.empty(sum(len(hashes) for hashes, _ in shingles), np.uint64)
    shingle_counts = np.zeros(passage_count, int)
    end = 0
    while shingles:
        hashes, indices = shingles.pop()
        batch = np.sort(hashes << rank_bits | rank_by_passage[indices])
        batch = batch[_mark_run_starts(batch)]
        np.add.at(shingle_counts, (batch & (1 << rank_bits) - 1).view(np.int64), 1)
        entries[end : end + len(batch)] = batch
        end += len(batch)
    entries = entries[:end]
    entries.sort()

    is_run_start = _mark_run_starts(entries >> rank_bits)
    is_shared = ~(is_run_start & np.roll(is_run_start, -1))
    ranks = (entries[is_shared] & (1 << rank_bits) - 1).view(np.int64)
    is_run_start = is_run_start[is_shared]
    run_ids = np.cumsum(is_run_start, dtype=np.int32) - 1
    frequencies = np.bincount(run_ids[is_run_start | _mark_run_starts(rank_clusters[ranks])])
    is_distinctive = (frequencies <= MAX_SHINGLE_FREQUENCY)[run_ids]
    ranks, run_ids = ranks[is_distinctive], run_ids[is_distinctive]

    # Pairing each entry with only its next neighbours bounds the time, and still connects clusters.
    pairs = np.concatenate(
        [
            (ranks[:-offset] << rank_bits | ranks[offset:])[run_ids[:-offset] == run_ids[offset:]]
            for offset in range(1, MAX_SHINGLE_FREQUENCY)
        ]
    )
    pairs, shared_counts = np.unique(pairs, return_counts=True)
    first, second = np.divmod(pairs, 1 << rank_bits)
    overlaps = shared_counts / np.minimum(shingle_counts[first], shingle_counts[second])
    is_match = (shared_counts >= _MIN_SHARED_SHINGLES) & (overlaps >= _MIN_OVERLAP_OF_SAME_LABEL)
    columns = order[first], order[second], shared_counts, overlaps
    return zip(*(column[is_match].tolist() for column in columns), strict=True)


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Marks each element that differs from its predecessor."""
    is_start = np.ones(len(values), bool)
    is_start[1:] = values[1:] != values[:-1]
    return is_start


def _find_components(node_count: int, links: Iterable[Link]) -> list[int]:
    """Returns the smallest node of each node's connected component (union-find)."""
    parents = list(range(node_count))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for link in links:
        smaller, larger = sorted(map(find_root, link))
        parents[larger] = smaller
    return list(map(find_root, range(node_count)))
