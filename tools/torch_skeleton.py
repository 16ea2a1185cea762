"""The skeleton network in plain PyTorch, from features on: the benchmark's baseline."""

import torch
from torch import Tensor
from torch_temporal import TemporalNetwork

HAND_FEATURE_COUNT = 170
POSITION_FEATURE_COUNT = 105


class SkeletonNetwork(TemporalNetwork):
    """One ensemble member and its cosine head."""

    def __init__(self, class_count: int, channel_count: int = 128, dropout: float = 0.0) -> None:
        sizes = {
            "hand": (HAND_FEATURE_COUNT, channel_count),
            "place": (POSITION_FEATURE_COUNT, channel_count),
            "mix": (3 * channel_count, channel_count),
        }
        super().__init__(sizes, class_count, channel_count, dropout)

    def forward(self, hands: Tensor, positions: Tensor) -> Tensor:
        """Classify `hands` (clips, time, 2, features) and `positions` (clips, time, features)."""
        parts = [self.encoder["hand"](hands).flatten(2), self.encoder["place"](positions)]
        return self.classify_steps(torch.cat(parts, -1).relu())
