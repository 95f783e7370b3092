"""Concatenates a model's vectors, so that an elementwise optimizer updates them in one kernel.

Most parameters are biases and layer-norm scales, whose updates cost less than a kernel launch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.flatten_util import ravel_pytree

from robustqa_jax.meta.task import PyTree


class FusedParams(NamedTuple):
    vectors: jax.Array  # All leaves with one axis, concatenated.
    others: list[jax.Array]


def _get_array_types(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), tree)


def create_vector_fusion(params: PyTree) -> tuple[Callable, Callable]:
    """Returns `fuse` and its inverse. They convert every subtree that is shaped like `params`."""
    leaves, structure = jax.tree.flatten(params)
    _, unravel = ravel_pytree([leaf for leaf in leaves if leaf.ndim == 1])

    def is_params(node: Any) -> bool:
        return _get_array_types(node) == _get_array_types(params)

    def is_fused(node: Any) -> bool:
        return isinstance(node, FusedParams)

    def fuse_node(node: PyTree) -> PyTree:
        if not is_params(node):
            return node
        values = jax.tree.leaves(node)
        vectors, _ = ravel_pytree([value for value in values if value.ndim == 1])
        return FusedParams(vectors, [value for value in values if value.ndim != 1])

    def split_node(node: PyTree) -> PyTree:
        if not is_fused(node):
            return node
        vectors, others = iter(unravel(node.vectors)), iter(node.others)
        values = [next(vectors if leaf.ndim == 1 else others) for leaf in leaves]
        return jax.tree.unflatten(structure, values)

    return (
        lambda tree: jax.tree.map(fuse_node, tree, is_leaf=is_params),
        lambda tree: jax.tree.map(split_node, tree, is_leaf=is_fused),
    )
