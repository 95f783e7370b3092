"""The windows that a stage samples its batches from."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from robustqa_jax.data.example import Example
from robustqa_jax.data.windows import Windows, concatenate_windows


@dataclasses.dataclass(frozen=True, eq=False)
class WindowPool:
    """Training windows with their examples.

    Attributes:
        key: A cache key for the content.
        windows: Those of `examples`, followed by any replay windows.
        examples: The original examples, followed by any EDA copies.
        original_indices: For each example, its own index or that of its original.
    """

    key: str
    windows: Windows
    examples: Sequence[Example]
    original_indices: np.ndarray
    is_augmented: bool = False

    def group_by_domain(self, label_indices: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """The trainable window indices of each domain, for the given originals or for all."""
        example_indices = self.windows.example_indices
        indices = np.flatnonzero(self.windows.trainable & (example_indices < len(self.examples)))
        if label_indices is not None:
            selected = np.isin(self.original_indices, label_indices)
            indices = indices[selected[example_indices[indices]]]
        domains = np.array([example.domain for example in self.examples])[example_indices[indices]]
        return {str(name): indices[domains == name] for name in np.unique(domains)}

    def get_replay_indices(self) -> np.ndarray:
        is_replay = self.windows.example_indices >= len(self.examples)
        return np.flatnonzero(self.windows.trainable & is_replay)


def add_replay(pool: WindowPool, source: WindowPool) -> WindowPool:
    """`pool` with the windows of `source` appended for replay."""
    counts = [len(pool.examples), len(source.examples)]
    windows = concatenate_windows([pool.windows, source.windows], counts)
    return dataclasses.replace(pool, key=f"{pool.key}+{source.key}", windows=windows)
