"""The full network: a backbone, one head for each label column, and the signer adversary."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from ml_collections import ConfigDict

from sldisent.config.settings import needs_adversary
from sldisent.errors import UserError
from sldisent.modalities.base import Examples
from sldisent.modalities.hand_poses import POSE_SIZE
from sldisent.models.adversary import SignerAdversary, SignerLogits
from sldisent.models.backbones import build_backbone
from sldisent.models.backbones.base import Backbone, Encoding, Head, Mode
from sldisent.models.layers import apply_dropout
from sldisent.models.matching import MatchingHead
from sldisent.models.ridge_adversary import RidgeAdversary
from sldisent.models.variables import Variables
from sldisent.ops.kernels import call_unoptimised


class Embedding(NamedTuple):
    """A frozen backbone's precomputed output, which replaces an example."""

    values: Float[np.ndarray, " size"]


class Outputs(NamedTuple):
    """Float32 in any precision. `logits` and `members` are each head's `HeadLogits`.

    `similarities` are to the references of an enrolled head, and None without one.
    `explained_variance` is the output of the `RidgeAdversary`. `poses` are the predicted and the
    target hand poses of `loss.pose`.
    """

    logits: dict[str, Float[Array, "batch classes"]]
    members: dict[str, Float[Array, "batch members classes"]]
    spatial: Float[Array, "batch time size"]
    temporal: Float[Array, "batch hidden"]
    signer: SignerLogits | None
    similarities: Float[Array, "batch references"] | None = None
    explained_variance: Float[Array, " batch"] | None = None
    poses: tuple[Float[Array, "batch time size"], Float[Array, "batch time size"]] | None = None


class Network(nn.Module):
    """Parameter groups: the backbone's, then `head0`, `head1` and so on, and auxiliary ones."""

    backbone: Backbone
    heads: tuple[Head, ...]
    dropout_rate: float
    signer_count: int
    has_adversary: bool
    has_ridge_adversary: bool
    adversary_on: str
    rematerialise: bool
    dtype: Any = jnp.float32
    axis_name: str | None = None  # The device axis that BatchNorm averages over.

    @nn.compact
    def __call__(
        self,
        examples: Examples | Embedding,
        *,
        training: bool = False,
        alpha: Float[Array, ""] | float = 0.0,
        keys: PRNGKeyArray | None = None,
        signers: Int[Array, " batch"] | None = None,
    ) -> Outputs:
        mode = Mode(training, self.dtype, self.axis_name, self.rematerialise)
        if isinstance(examples, Embedding):
            embedding = jnp.asarray(examples.values)
            encoding = Encoding(embedding[:, None], embedding[:, None], embedding)
        else:
            inputs = self.backbone.augment_examples(examples, keys)
            encoding = self.backbone.encode_inputs(inputs, keys, mode)
        spatial, states, temporal = (x.astype(jnp.float32) for x in encoding)
        if temporal.shape[1:] != (self.backbone.embedding_size,):
            raise UserError(
                f"{type(self.backbone).__name__}: embedding_size is "
                f"{self.backbone.embedding_size}, but Encoding.temporal has the shape "
                f"{temporal.shape}"
            )

        features = apply_dropout(temporal, self.dropout_rate, keys, salt=1)
        logits = {}
        members = {}
        similarities = None
        for index, head in enumerate(self.heads):
            # Module names become paths, so they use the index rather than the column's name.
            name = f"head{index}"
            if head.is_enrolled:
                matching_head = MatchingHead(head.class_count, name=name)
                logits[head.name], similarities = matching_head(features)
                members[head.name] = logits[head.name][:, None]
            else:
                logits[head.name], members[head.name] = self.backbone.apply_head(
                    features, head, name, mode
                )

        signer = None
        explained_variance = None
        on_encoder = self.adversary_on == "encoder"
        summary, steps = (spatial.mean(axis=1), spatial) if on_encoder else (temporal, states)
        if self.has_adversary and training:
            adversary = SignerAdversary(
                self.signer_count, layer_count=2 if on_encoder else 3, name="adversary"
            )
            signer = adversary(summary, steps, jnp.asarray(alpha))
        if self.has_ridge_adversary and signers is not None:
            ridge = RidgeAdversary(self.signer_count, self.axis_name, name="ridge_adversary")
            explained_variance = ridge(summary, signers)
        poses = None
        modality = self.backbone.modality
        if training and modality.has_pose_targets and not isinstance(examples, Embedding):
            predicted = nn.Dense(POSE_SIZE, name="pose_head")(spatial)
            if keys is not None:
                targets = jax.vmap(modality.sample_pose_targets)(examples, keys)
                frame_count = targets.shape[1]
                # A user's backbone may have fewer steps than frames.
                predicted = predicted[:, np.arange(frame_count) * spatial.shape[1] // frame_count]
                poses = predicted, targets.reshape(predicted.shape)
        return Outputs(
            logits, members, spatial, temporal, signer, similarities, explained_variance, poses
        )

    @nn.nowrap
    def compute_probabilities(self, outputs: Outputs) -> dict[str, Float[Array, "batch classes"]]:
        """Return each head's softmax of `outputs`, or its sigmoids if it is multi-label."""
        return {
            head.name: (nn.sigmoid if head.multi_label else nn.softmax)(outputs.logits[head.name])
            for head in self.heads
        }


def build_network(
    config: ConfigDict,
    vocabularies: Mapping[str, Sequence[str]],
    signer_count: int,
    backbone: Backbone | None = None,
    enrolled_head: str | None = None,
) -> Network:
    """Build the float32 network of `config`, by default with a `backbone` that has no view.

    The head named `enrolled_head` matches reference clips.
    """
    model = config.model
    return Network(
        backbone=backbone or build_backbone(config),
        heads=tuple(
            Head(name, len(vocabularies[name]), name in model.multi_label, name == enrolled_head)
            for name in model.heads
        ),
        dropout_rate=model.dropout,
        signer_count=signer_count,
        has_adversary=bool(signer_count) and needs_adversary(config),
        has_ridge_adversary=bool(signer_count and config.loss.ridge),
        adversary_on=config.loss.adversary_on,
        rematerialise=config.train.rematerialise,
    )


def initialise_variables(network: Network, seed: int, *, with_backbone: bool = True) -> Variables:
    """Return random variables for `network`, with its backbone if `with_backbone`."""
    variables = call_unoptimised(_create_initialiser(network, with_backbone), jax.random.key(seed))
    return network.backbone.initialise_variables(variables, seed)


def get_variable_shapes(network: Network, *, with_backbone: bool = True) -> Variables:
    """Return the shapes of `initialise_variables` for `network` and `with_backbone`."""
    return jax.eval_shape(_create_initialiser(network, with_backbone), jax.random.key(0))


def _create_initialiser(network: Network, with_backbone: bool) -> Callable[[Array], Variables]:
    if with_backbone:
        spec = network.backbone.modality.get_example_spec()
        examples = jax.tree.map(lambda leaf: np.zeros((1, *leaf.shape), leaf.dtype), spec)
    else:
        examples = Embedding(np.zeros((1, network.backbone.embedding_size), np.float32))
    network = network.clone(rematerialise=False)
    signers = np.zeros(1, np.int32)
    return lambda key: dict(network.init(key, examples, training=True, signers=signers))
