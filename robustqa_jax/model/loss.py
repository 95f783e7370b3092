"""The span loss over a token buffer."""

import jax
import jax.numpy as jnp
from jax import Array


def compute_span_loss(
    logits: Array,
    targets: Array,
    window_indices: Array,
    loss_weights: Array,
    soft_labels: Array | None = None,
    robustness: float = 0.0,
) -> Array:
    """L = -Σ_w loss_weights[w] (log p_w(starts) + log p_w(ends)) / 2.

    Each p_w is a softmax over the tokens of window w, summed over the tokens that `targets` marks.

    Args:
        logits: [token, (start, end)].
        targets: [token]: bit 0 marks a start and bit 1 an end.
        window_indices: [token]: out of range for padding.
        loss_weights: [window]: fractions of the batch, so that micro-batch losses add up.
        soft_labels: [token, (start, end)]: a teacher's distribution over each window, scaled to
            the teacher's fraction of that window's loss.
        robustness: q of the generalized cross-entropy (1 - p^q) / q. It scales a label's gradient
            by p^q, which down-weights labels of very low probability.
    """
    logits = logits.T[:, None, :]
    is_member = window_indices == jnp.arange(len(loss_weights))[:, None]
    is_target = (targets & jnp.array([1, 2])[:, None, None]) > 0
    normalizers = jax.nn.logsumexp(jnp.where(is_member, logits, -1e30), axis=-1)
    target_logits = jax.nn.logsumexp(jnp.where(is_member & is_target, logits, -1e30), axis=-1)
    losses = normalizers - target_logits
    if robustness:
        robust_losses = -jnp.expm1(-robustness * losses.mean(axis=0)) / robustness
        losses = jnp.broadcast_to(robust_losses, losses.shape)
    if soft_labels is not None:
        teacher = jnp.where(is_member, soft_labels.T[:, None, :], 0)
        cross_entropy = jnp.where(is_member, teacher * (normalizers[..., None] - logits), 0)
        losses = (1 - teacher.sum(axis=-1)) * losses + cross_entropy.sum(axis=-1)
    return jnp.sum(loss_weights * losses) / 2
