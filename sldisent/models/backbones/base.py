"""`Backbone`: the interface between a network's encoder and the rest of the package."""

import abc
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray
from ml_collections import ConfigDict

from sldisent.config.settings import select_settings
from sldisent.data.views import View
from sldisent.modalities.base import Examples, Modality
from sldisent.modalities.frames import FrameModality
from sldisent.models.matching import EmbeddingSpace
from sldisent.models.variables import Variables


class Mode(NamedTuple):
    """How a network is applied. BatchNorm averages over the device axis `axis_name`."""

    training: bool
    dtype: Any
    axis_name: str | None
    rematerialise: bool


class Encoding(NamedTuple):
    """Float32 embeddings: per step before and after the temporal model, and per clip."""

    spatial: Float[Array, "batch time size"]
    states: Float[Array, "batch time state_size"]
    temporal: Float[Array, "batch embedding_size"]


class Head(NamedTuple):
    """A label column. If `is_enrolled`, it is a `MatchingHead` and not the backbone's kind."""

    name: str
    class_count: int
    multi_label: bool
    is_enrolled: bool = False


class HeadLogits(NamedTuple):
    """The logits for prediction, and those of the ensemble members, whose losses are summed."""

    logits: Float[Array, "batch classes"]
    members: Float[Array, "batch members classes"]


@dataclass(frozen=True)
class Backbone(abc.ABC):
    """An encoder and its kind of head. Subclasses define `embedding_size` and `encode_inputs`.

    It is not a linen module. `Network` calls its methods, so the modules that they create are
    parameter groups of the network.

    Attributes:
        config: Only the settings in `config_keys`.
        modality: An instance of `modality_class`.
    """

    config: ConfigDict
    modality: Modality

    modality_class: ClassVar[type[Modality]] = FrameModality
    config_keys: ClassVar[frozenset[str]] = frozenset()
    shape_keys: ClassVar[frozenset[str]] = frozenset()  # They cannot differ from a parent run's.
    has_pretrained_weights: ClassVar[bool] = False  # See `load_pretrained_variables`.
    recomputes_batch_stats: ClassVar[bool] = False  # Before each checkpoint.

    @classmethod
    def from_config(cls, config: ConfigDict, view: View | None) -> Self:
        """Build the backbone for clips in `view`. It gets only its own keys of `config`."""
        modality_config = select_settings(config, cls.modality_class.config_keys)
        return cls(
            select_settings(config, cls.config_keys), cls.modality_class(modality_config, view)
        )

    @classmethod
    def get_all_keys(cls) -> frozenset[str]:
        """Return the config keys of this backbone and of its modality."""
        return cls.modality_class.config_keys.union(cls.config_keys)

    @property
    @abc.abstractmethod
    def embedding_size(self) -> int:
        """The size of `Encoding.temporal`."""

    def augment_examples(self, examples: Examples, keys: PRNGKeyArray | None) -> Any:
        """Apply the modality's device augmentation to each of `examples`, with its key."""
        return jax.vmap(self.modality.augment_example)(examples, keys)

    @abc.abstractmethod
    def encode_inputs(self, inputs: Any, keys: PRNGKeyArray | None, mode: Mode) -> Encoding:
        """Encode a batch.

        Args:
            inputs: The result of `augment_examples`. Frames have the shape (batch, time, size,
                size, 3), with RGB values from 0 to 255.
            keys: A random key for each clip, or None in inference.
            mode: Whether this is training, and the precision to compute in.
        """

    def apply_head(
        self, embedding: Float[Array, "batch size"], head: Head, name: str, mode: Mode
    ) -> HeadLogits:
        """Classify `embedding` for `head`, with modules whose names start with `name`."""
        logits = nn.Dense(head.class_count, name=name)(embedding)
        return HeadLogits(logits, logits[:, None])

    def imprint_head(
        self,
        parameters: Variables,
        embeddings: Float[np.ndarray, "clips size"],
        is_in_class: Bool[np.ndarray, "clips classes"],
    ) -> Variables:
        """Return a head's `parameters`, initialised from the training clips' `embeddings`.

        It is called if `model.imprint` is set and is in `config_keys`.
        """
        raise NotImplementedError

    def get_embedding_space(self, variables: Variables) -> EmbeddingSpace:
        """Return the space in which a trained network with `variables` compares embeddings."""
        zeros = np.zeros((1, self.embedding_size), np.float32)
        return EmbeddingSpace(zeros, np.ones_like(zeros))

    def initialise_variables(self, variables: Variables, seed: int) -> Variables:
        """Return linen's initial `variables` with any changes that the backbone makes."""
        return variables

    def load_pretrained_variables(self, variables: Variables, source: str) -> Variables:
        """Return `variables` with the weights that `source` names, if `has_pretrained_weights`."""
        raise NotImplementedError

    def list_parent_modules(self, name: str) -> list[str]:
        """Return the modules of a parent run that can initialise the module `name`, best first."""
        return [name]
