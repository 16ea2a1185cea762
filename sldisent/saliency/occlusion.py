"""Adaptive occlusion sensitivity analysis: how much a probability drops under each mask."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from sldisent.inference.classifier import build_inference_function
from sldisent.inference.recognizer import Recognizer
from sldisent.io.progress import create_progress_bar
from sldisent.modalities.base import Examples
from sldisent.models.variables import Variables
from sldisent.ops.allocator import release_freed_memory
from sldisent.ops.kernels import compile_with_onednn
from sldisent.ops.padded_arrays import get_namespace
from sldisent.saliency.tubes import render_tube_mask, trace_tubes

type ImportanceMap = Float[np.ndarray, "time size size"]


class OcclusionResult(NamedTuple):
    """The class `target`, all classes' probabilities without a mask, and the importance map."""

    target: int
    probabilities: Float[np.ndarray, " classes"]
    importance: ImportanceMap


class Occluder:
    """One head's probabilities under masks. It compiles once for any number of clips."""

    def __init__(self, recognizer: Recognizer, head: str) -> None:
        run = recognizer.run
        self._variables = jax.tree.map(lambda x: x.addressable_data(0), recognizer.variables)
        self._modality = run.modality
        self._classifier = recognizer.classifier
        self._batch_size = self._classifier.batch_size

        def compute_probabilities(
            variables: Variables, inputs: Examples, masks: Array, precision: str = "float32"
        ) -> Any:
            infer = build_inference_function(
                run, rematerialise=run.config.train.rematerialise, precision=precision
            )
            occluded = jax.vmap(self._modality.occlude_example, (None, 0))(inputs, masks)
            return infer(variables, occluded).probabilities[head]

        def compute_gradient(
            mask: Array, target: Array, variables: Variables, inputs: Examples
        ) -> Array:
            # Backward rules are traced after `infer` has left its own context.
            with jax.default_matmul_precision("highest"):
                return jax.grad(
                    lambda x: compute_probabilities(variables, inputs, x[None])[0, target]
                )(mask)

        self._functions = {
            name: compile_with_onednn(jax.jit(partial(compute_probabilities, precision=name)))
            for name in {"float32", self._classifier.precision}
        }
        self._compute_gradient = compile_with_onednn(jax.jit(compute_gradient))

    def compute_masked_probabilities(
        self,
        inputs: Examples,
        masks: Float[Array | np.ndarray, "masks ..."],
        precision: str = "float32",
    ) -> Float[np.ndarray, "masks classes"]:
        """Return the head's probabilities for `inputs` under each of `masks`."""
        padding = [(0, -len(masks) % self._batch_size)] + [(0, 0)] * (masks.ndim - 1)
        padded = get_namespace(masks).pad(masks, padding)
        chunks = padded.reshape(-1, self._batch_size, *masks.shape[1:])
        results = np.concatenate(
            [self._functions[precision](self._variables, inputs, x) for x in chunks]
        )
        release_freed_memory()
        return results[: len(masks)]

    def compute_importance(
        self, inputs: Examples, target: int | None, *, fast: bool
    ) -> OcclusionResult:
        """Each mask's drop in the probability of class `target`, spread over the mask's pixels.

        Without `target`, it is the likeliest. `fast` estimates every drop from one gradient.
        """
        frames = self._modality.get_frames(inputs)
        centres, groups = trace_tubes(frames)
        inputs = jax.device_put(inputs)
        importance = jnp.zeros(frames.shape[:3])
        (unmasked,) = self.compute_masked_probabilities(inputs, importance[None])
        target = int(unmasked.argmax()) if target is None else target
        if fast:
            # At mask 0.5, since a confident model's gradient at mask 0 is mostly noise.
            gradient = self._compute_gradient(importance + 0.5, target, self._variables, inputs)
        else:
            precision = self._classifier.select_precision(len(groups))
            # The drops are relative to a probability with the same rounding.
            (baseline,) = self.compute_masked_probabilities(inputs, importance[None], precision)
        with create_progress_bar("explain", len(groups), "mask", show=not fast) as bar:
            for first in range(0, len(groups), self._batch_size):
                masks = _render_masks(
                    centres, groups[first : first + self._batch_size], frames.shape[1]
                )
                if fast:
                    drops = -jnp.tensordot(masks, gradient, 3, precision="highest")
                else:
                    masked = self.compute_masked_probabilities(inputs, masks, precision)
                    drops = baseline[target] - masked[:, target]
                importance = _accumulate_importance(importance, drops, masks).block_until_ready()
                bar.update(len(masks))
        return OcclusionResult(target, unmasked, np.asarray(importance))


@jax.jit(static_argnums=2)
def _render_masks(
    centres: Array, groups: Int[Array, "masks 4"], size: int
) -> Float[Array, "masks time size size"]:
    return jax.vmap(lambda group: render_tube_mask(centres[group], size))(groups)


@jax.jit
def _accumulate_importance(importance: Array, drops: Float[Array, " masks"], masks: Array) -> Array:
    return importance + jnp.tensordot(
        drops / masks.sum(axis=(1, 2, 3)), masks, 1, precision="highest"
    )
