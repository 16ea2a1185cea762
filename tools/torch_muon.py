"""Muon where `torch.optim.Muon` does not serve: for convolutions, and in float32."""

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with "match_rms_adamw", which orthogonalises in `dtype`."""

    def __init__(
        self, kernels: list[nn.Parameter], lr: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(kernels, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for kernel in group["params"]:
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
            momentum.lerp_(kernel.grad, 1 - _MOMENTUM)
            matrix = kernel.grad.lerp(momentum, _MOMENTUM).flatten(1).to(self.dtype)
            update = orthogonalise_matrix(matrix).reshape(kernel.shape)
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            kernel.add_(update, alpha=-0.2 * group["lr"] * max(matrix.shape) ** 0.5)


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return `matrix` after Muon's five Newton-Schulz iterations."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise_matrix(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x
