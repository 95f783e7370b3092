import jax
import numpy as np
import pytest
import torch

from robustqa_jax.model.loss import compute_span_loss


@pytest.mark.parametrize(("robustness", "weight"), [(0.3, 0), (1, 0), (0, 0.4), (0, 1), (0.3, 0.5)])
def test_the_loss_and_its_gradient_match_pytorch(robustness, weight):
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(12, 2)).astype("f4")
    window_indices = np.array([0] * 4 + [1] * 6 + [3] * 2)  # Window 2 is unused, and 3 is padding.
    targets = np.array([0, 1, 2, 0, 0, 3, 0, 1, 2, 0, 3, 3])  # The second window has two mentions.
    teacher = np.concatenate([rng.dirichlet(np.ones(size), 2).T for size in (4, 6, 2)]).astype("f4")

    torch_logits, expected = torch.tensor(logits, requires_grad=True), 0
    for window in (0, 1):
        mask = window_indices == window
        start, end = torch_logits[mask].softmax(0).T
        likelihood = (start[targets[mask] & 1 > 0].sum() * end[targets[mask] & 2 > 0].sum()).sqrt()
        hard = (1 - likelihood**robustness) / robustness if robustness else -likelihood.log()
        soft = torch.nn.functional.cross_entropy(
            torch_logits[mask].T, torch.tensor(teacher[mask].T)
        )
        expected += ((1 - weight) * hard + weight * soft) / 2
    expected.backward()

    loss, gradient = jax.value_and_grad(compute_span_loss)(
        logits, targets, window_indices, np.float32([0.5, 0.5, 0]), weight * teacher, robustness
    )
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    np.testing.assert_allclose(gradient, torch_logits.grad, atol=1e-6)
