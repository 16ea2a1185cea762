"""The base of the backbones that encode each frame (Eq. 1 and 2) and then run an LSTM (Eq. 3)."""

import abc

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, Real

from sldisent.models.backbones.base import Backbone, Encoding, Mode
from sldisent.models.layers import LSTM, apply_dropout
from sldisent.models.pixels import PIXEL_KEYS, prepare_pixels

FRAME_EMBEDDING_SIZE = 512


class RecurrentBackbone(Backbone):
    """A frame encoder followed by an LSTM, as in section 4.2 of Erdoğan and Baytaş."""

    config_keys = PIXEL_KEYS | {"model.lstm_size", "model.readout", "model.dropout"}
    shape_keys = frozenset({"model.lstm_size"})

    @property
    def embedding_size(self) -> int:
        return self.config.model.lstm_size

    @abc.abstractmethod
    def build_frame_encoder(self, mode: Mode) -> nn.Module:
        """Return the module named `encoder`, which maps frames to their embeddings."""

    def encode_inputs(
        self, inputs: Real[Array, "batch time size size 3"], keys: PRNGKeyArray | None, mode: Mode
    ) -> Encoding:
        model = self.config.model
        embeddings = self.build_frame_encoder(mode)(prepare_pixels(inputs, self.config, mode.dtype))
        embeddings = embeddings.reshape(*inputs.shape[:2], -1)
        lstm_inputs = apply_dropout(embeddings, model.dropout, keys, salt=0)
        states = LSTM(model.lstm_size, name="lstm")(lstm_inputs)
        temporal = states[:, -1] if model.readout == "last" else states.mean(axis=1)
        return Encoding(embeddings.astype(jnp.float32), states, temporal)
