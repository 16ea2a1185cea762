"""Convolutions over time and the cosine head in plain PyTorch, for the benchmark's baselines."""

import torch
from torch import Tensor, nn
from torch.nn import functional

_DILATIONS = (1, 2, 2)
_COSINE_SCALE = 16.0


class NormalisedLinear(nn.Module):
    """A linear map of the last axis, followed by BatchNorm over all other axes."""

    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        self.linear = nn.Linear(input_size, output_size, bias=False)
        self.norm = nn.BatchNorm1d(output_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.linear(x.flatten(0, -2))).unflatten(0, x.shape[:-1])


class TemporalNetwork(nn.Module):
    """The layers have the names of sldisent's. `sizes` has a subclass's, which include "mix"."""

    def __init__(
        self,
        sizes: dict[str, tuple[int, int]],
        class_count: int,
        channel_count: int,
        dropout: float,
    ) -> None:
        super().__init__()
        sizes = {
            **sizes,
            **dict.fromkeys(("time0", "time1", "time2"), (3 * channel_count, channel_count)),
            "wide": (channel_count, 2 * channel_count),
        }
        self.encoder = nn.ModuleDict({name: NormalisedLinear(*x) for name, x in sizes.items()})
        self.dropout = nn.Dropout(dropout)
        self.head_norm = nn.BatchNorm1d(4 * channel_count, affine=False)
        self.directions = nn.Parameter(0.05 * torch.randn(class_count, 4 * channel_count))

    def classify_steps(self, steps: Tensor) -> Tensor:
        """Return the logits for `steps` of shape (clips, time, features)."""
        layers = self.encoder
        x = layers["mix"](steps)
        frame_count = x.shape[1]
        for index, dilation in enumerate(_DILATIONS):
            padded = functional.pad(x, (0, 0, dilation, dilation))
            taps = torch.cat([padded[:, :frame_count], x, padded[:, -frame_count:]], -1)
            x = x + layers[f"time{index}"](taps).relu() * self.dropout(torch.ones_like(x[:, :1]))
        x = layers["wide"](x).relu()
        embedding = self.head_norm(torch.cat([x.mean(1), x.amax(1)], -1))
        cosines = functional.normalize(embedding) @ functional.normalize(self.directions).T
        return _COSINE_SCALE * cosines
