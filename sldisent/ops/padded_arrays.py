"""Operations along a frame axis whose length depends on the data, for NumPy and JAX arrays.

A NumPy result has its exact length. A traced JAX array cannot, so it is padded at the end: indices
with -1, and other values with a fill value. JAX is imported only for a JAX argument.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

type AnyArray = Any  # A NumPy or JAX array.
type Scalar = Any  # A Python or NumPy number, or a JAX array of shape ().


def get_namespace(array: AnyArray) -> Any:
    """Return `numpy` or `jax.numpy`, whichever `array` belongs to."""
    return array.__array_namespace__()


def is_statically_true(condition: Scalar) -> bool:
    """Return whether `condition` is true and not traced, so that an early return is possible."""
    return isinstance(condition, bool | np.bool_) and bool(condition)


def convert_scalar(value: Scalar) -> Scalar:
    """Return a NumPy `value` as a Python number, and a JAX `value` unchanged."""
    return value.item() if get_namespace(value) is np else value


def create_indices(count: Scalar, capacity: Any) -> Int[AnyArray, " indices"]:
    """Return the indices from 0 to `count`, padded to `capacity` if `count` is a JAX array."""
    if isinstance(count, int | np.generic | np.ndarray):
        return np.arange(int(count))
    xp = get_namespace(count)
    indices = xp.arange(capacity)
    return xp.where(indices < count, indices, -1)


def slice_frames(
    array: AnyArray, start: Scalar, stop: Scalar, fill_value: float, *, reverse: bool = False
) -> AnyArray:
    """Return `array[start:stop]`, reversed if `reverse`, and padded with `fill_value`."""
    xp = get_namespace(array)
    if xp is np:
        return array[start:stop][::-1] if reverse else array[start:stop]
    offsets = xp.arange(array.shape[0])
    indices = stop - 1 - offsets if reverse else start + offsets
    return take_frames(array, xp.where(offsets < stop - start, indices, -1), fill_value)


def take_frames(array: AnyArray, indices: Int[AnyArray, " indices"], fill_value: float) -> AnyArray:
    """Return `array[indices]`, with `fill_value` where `indices` is padding."""
    if get_namespace(array) is np:
        return array[indices]
    return array.at[indices].get(mode="fill", fill_value=fill_value, wrap_negative_indices=False)


def find_true_indices(mask: Bool[AnyArray, " frames"]) -> Int[AnyArray, " indices"]:
    """Return the indices at which `mask` is true, in ascending order."""
    xp = get_namespace(mask)
    indices = xp.argsort(~mask, stable=True)
    return take_frames(indices, create_indices(mask.sum(), mask.shape[0]), -1)


def find_last_index(mask: Bool[AnyArray, " frames"]) -> Scalar:
    """Return the last index at which `mask` is true, or -1."""
    xp = get_namespace(mask)
    return convert_scalar(xp.where(mask, xp.arange(mask.shape[0]), -1).max())


def find_nearest_indices(
    mask: Bool[AnyArray, "frames ..."],
) -> tuple[Int[AnyArray, "frames ..."], Int[AnyArray, "frames ..."]]:
    """Return the nearest index at or before, and at or after, each frame at which `mask` is true.

    Where there is none, the results are -1 and the length of `mask`.
    """
    xp = get_namespace(mask)
    indices = xp.expand_dims(xp.arange(mask.shape[0]), tuple(range(1, mask.ndim)))
    previous = xp.where(mask, indices, -1)
    following = xp.where(mask, indices, mask.shape[0])
    if xp is np:
        return np.maximum.accumulate(previous), np.minimum.accumulate(following[::-1])[::-1]
    from jax import lax

    return lax.cummax(previous), lax.cummin(following, reverse=True)


def search_sorted(
    values: Float[AnyArray, " frames"], queries: Float[AnyArray, " queries"]
) -> Int[AnyArray, " queries"]:
    """Return the index of the last of the ascending `values` that is at most each of `queries`."""
    if get_namespace(values) is np:
        return np.searchsorted(values, queries, side="right") - 1
    # JAX's binary search needs a static length.
    return (values <= queries[:, None]).sum(axis=1) - 1


def compute_nanmedian(values: Float[AnyArray, "frames ..."]) -> Float[AnyArray, "..."]:
    """Return the median of the rows of `values` that are not NaN, or NaN if there is none."""
    xp = get_namespace(values)
    count = (~xp.isnan(values)).sum() // np.prod(values.shape[1:], dtype=int)
    ordered = xp.sort(values, axis=0)  # NaN is last.
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2


def interpolate_gaps(
    values: Float[AnyArray, "frames points channels"],
    is_present: Bool[AnyArray, "frames points"],
    default: Shaped[AnyArray, "#points #channels"],
) -> Float[AnyArray, "frames points channels"]:
    """Interpolate `values` linearly between the frames in `is_present`, in float64.

    The first and last present value extend to the ends. A point that is never present gets
    `default`.
    """
    xp = get_namespace(values)
    values = values.astype(float)
    is_ever_present = is_present.any(axis=0)
    if not is_statically_true((is_present == is_ever_present).all()):
        frame_count, point_count = is_present.shape
        previous, following = find_nearest_indices(is_present)
        following = xp.where(following < frame_count, following, xp.maximum(previous, 0))
        previous = xp.where(previous >= 0, previous, following)
        rows = values.reshape(frame_count * point_count, -1)
        start = xp.take(rows, previous * point_count + xp.arange(point_count), axis=0)
        end = xp.take(rows, following * point_count + xp.arange(point_count), axis=0)
        slopes = (end - start) / xp.maximum(following - previous, 1)[..., None]
        values = slopes * (xp.arange(frame_count)[:, None] - previous)[..., None] + start
    return xp.where(is_ever_present[:, None], values, default)


def scan_frames(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: AnyArray,
    arrays: tuple[AnyArray, ...],
    *,
    reverse: bool = False,
) -> tuple[AnyArray, AnyArray]:
    """Return `jax.lax.scan` of `step` over `arrays` from the initial `state`."""
    if get_namespace(arrays[0]) is not np:
        from jax import lax

        return lax.scan(step, state, arrays, reverse=reverse)
    order = slice(None, None, -1 if reverse else 1)
    outputs = []
    for row in zip(*(array[order] for array in arrays), strict=True):
        state, output = step(state, row)
        outputs.append(output)
    return state, np.array(outputs[order])
