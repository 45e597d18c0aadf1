"""A training loop that is tuned for convergence within a few thousand step_count on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from tqdm import trange


def _orthogonalize_update(update: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration. torch.optim.Muon rejects convolution weights and is slow without bfloat16."""
    matrix = update.flatten(1)
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide_matrix = (matrix.T if is_tall else matrix) / (matrix.norm() + 1e-12)
    for _ in range(4):
        gram = wide_matrix @ wide_matrix.T
        wide_matrix = 3.4445 * wide_matrix + (2.0315 * gram @ gram - 4.775 * gram) @ wide_matrix
    return (wide_matrix.T if is_tall else wide_matrix).reshape(update.shape) * 0.2 * max(matrix.shape) ** 0.5


def train_model(model: nn.Module, compute_loss: Callable[[], Tensor], *, step_count: int, max_lr: float) -> None:
    """Minimize `compute_loss()`: Muon for the matrices, Adam for other parameters, with warm-up and linear decay."""
    model.to(memory_format=torch.channels_last)
    parameters = list(model.parameters())
    momenta = {param: torch.zeros_like(param) for param in parameters if param.ndim > 1 and min(param.shape[:2]) >= 8}
    adam = torch.optim.Adam([param for param in parameters if param not in momenta], betas=(0.9, 0.99), fused=True)
    progress, mean_loss = trange(step_count, desc=type(model).__name__, mininterval=20), 0.0
    for step in progress:
        adam.param_groups[0]["lr"] = lr = max_lr * min((step + 1) / 50, 1, 1.5 * (1 - step / step_count))
        loss = compute_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        adam.step()
        for weight, momentum in momenta.items():
            assert weight.grad is not None
            momentum.lerp_(weight.grad, 0.08)
            update = _orthogonalize_update(weight.grad.lerp(momentum, 0.92))
            weight.data.sub_(update + 0.03 * weight.data, alpha=lr)
        model.zero_grad()
        mean_loss += (loss.item() - mean_loss) / min(step + 1, 100)
        progress.set_postfix(loss=mean_loss, refresh=False)
    model.to(memory_format=torch.contiguous_format).requires_grad_(False)
