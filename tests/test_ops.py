import re
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sldisent.ops import cpu_convolution, kernels, winograd
from sldisent.ops.channels import add_bias, apply_batch_norm
from sldisent.ops.convolution import convolve_2d, convolve_3d, convolve_with_lax
from sldisent.ops.heatmaps import convolve_heatmaps
from sldisent.ops.pooling import apply_max_pool, pool_with_lax
from sldisent.ops.recurrence import run_lstm, scan_lstm
from sldisent.ops.reversal import compute_reversal_weight, reverse_gradient


def sample_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def compute_value_and_gradients(compile_function, function, *inputs):
    def apply_vjp(*inputs):
        value, vjp_function = jax.vjp(function, *inputs)
        return value, *vjp_function(jnp.asarray(sample_normal(*value.shape), value.dtype))

    return [
        np.asarray(result, np.float32) for result in compile_function(jax.jit(apply_vjp))(*inputs)
    ]


def assert_matches_reference(function, reference, *inputs, tolerance=1e-5):
    expected_results = compute_value_and_gradients(
        lambda f: f, reference, *(x.astype(np.float32) for x in inputs)
    )
    for actual, expected in zip(
        compute_value_and_gradients(kernels.compile_with_onednn, function, *inputs),
        expected_results,
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@settings(max_examples=20)
@given(
    batch=st.integers(1, 5),
    height=st.integers(7, 17),
    width=st.sampled_from([7, 10, 16, 17]),
    inputs=st.sampled_from([1, 3, 8, 64]),
    outputs=st.sampled_from([2, 8, 24]),
    window=st.tuples(*[st.sampled_from([1, 3, 4, 7])] * 2),
    strides=st.tuples(*[st.integers(1, 3)] * 2),
)
@example(batch=6, height=128, width=128, inputs=16, outputs=8, window=(3, 3), strides=(1, 1))
@example(batch=2, height=16, width=16, inputs=3, outputs=8, window=(4, 4), strides=(2, 2))
@example(batch=40, height=2, width=2, inputs=8, outputs=8, window=(3, 3), strides=(1, 1))
@example(batch=3, height=1, width=2, inputs=64, outputs=8, window=(3, 3), strides=(2, 2))
def test_convolution_matches_lax(batch, height, width, inputs, outputs, window, strides):
    assert_matches_reference(
        lambda x, kernel: convolve_2d(x, kernel, strides),
        lambda x, kernel: convolve_with_lax(x, kernel, strides),
        sample_normal(batch, height, width, inputs),
        sample_normal(*window, inputs, outputs),
        tolerance=5e-5,
    )


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize(
    ("shape", "window", "strides"),
    [
        ((19, 18, 17, 3), (3, 3), (1, 1)),
        ((3, 9, 12, 5), (4, 4), (2, 2)),
        ((2, 8, 700, 4), (7, 1), (2, 1)),
    ],
)
def test_kernel_gradient_matches_lax_with_and_without_onednn(
    monkeypatch, onednn, shape, window, strides
):
    monkeypatch.setattr(kernels, "has_onednn", lambda: onednn)
    x = sample_normal(*shape)
    y, vjp_function = jax.vjp(
        lambda k: convolve_with_lax(x, k, strides), sample_normal(*window, shape[-1], 6)
    )
    (expected,) = vjp_function(y)
    gradient = jax.jit(
        partial(cpu_convolution.compute_kernel_gradient, window=window, strides=strides)
    )
    np.testing.assert_allclose(
        np.float32(gradient(*(z.astype(jnp.bfloat16) for z in (x, y)))),
        expected,
        atol=1e-2 * np.abs(expected).max(),
    )


@pytest.mark.parametrize("shape", [(16, 8, 8, 96), (9, 14, 7, 104), (300, 4, 4, 128)])
def test_winograd_matches_lax(shape):
    assert winograd.is_applicable(sample_normal(*shape), (3, 3), (1, 1))
    assert_matches_reference(
        lambda x, kernel: convolve_2d(x, kernel, (1, 1)),
        lambda x, kernel: convolve_with_lax(x, kernel, (1, 1)),
        sample_normal(*shape),
        sample_normal(3, 3, shape[-1], 96),
        tolerance=5e-5,
    )


@pytest.mark.parametrize(("channels", "stride"), [(8, 1), (128, 1), (128, 2)])
def test_bfloat16_convolution_matches_float32(channels, stride):
    assert_matches_reference(
        lambda x, kernel: convolve_2d(x, kernel, (stride, stride)),
        lambda x, kernel: convolve_with_lax(x, kernel, (stride, stride)),
        sample_normal(4, 8, 7, channels).astype(jnp.bfloat16),
        sample_normal(3, 3, channels, channels).astype(jnp.bfloat16),
        tolerance=1e-2,
    )


def convolve_3d_with_lax(x, kernel, stride, transpose=False):
    strides = [stride if size > 1 else 1 for size in kernel.shape[:3]]
    layout = ("NDHWC", "DHWIO", "NDHWC")
    if transpose:
        padding = [(1, 2) if size > 1 else (0, 0) for size in kernel.shape[:3]]
        return jax.lax.conv_transpose(
            x, kernel, strides, padding, None, layout, transpose_kernel=True
        )
    padding = [(size // 2,) * 2 for size in kernel.shape[:3]]
    return jax.lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


@pytest.mark.parametrize(
    ("window", "stride", "transpose", "channels"),
    [
        ((1, 1, 1), 1, False, 8),
        ((7, 1, 1), 2, False, 8),
        ((1, 3, 3), 2, False, 64),
        ((3, 1, 1), 2, True, 8),
        ((3, 1, 1), 2, True, 64),
        ((1, 3, 3), 2, True, 8),
        ((1, 3, 3), 2, True, 64),
    ],
)
def test_conv3d_matches_lax(window, stride, transpose, channels):
    assert_matches_reference(
        lambda x, kernel: convolve_3d(x, kernel, stride, transpose),
        lambda x, kernel: convolve_3d_with_lax(x, kernel, stride, transpose),
        sample_normal(2, 4, 6, 5, channels),
        sample_normal(*window, channels, channels),
    )


def test_convolving_profiles_matches_convolving_heatmaps():
    def convolve_dense_heatmaps(rows, columns, kernel):
        return convolve_3d_with_lax(
            2 * jnp.einsum("btph,btpw->bthwp", rows, columns) - 1, kernel, 2
        )

    assert_matches_reference(
        lambda *inputs: convolve_heatmaps(*inputs, 2),
        convolve_dense_heatmaps,
        sample_normal(2, 3, 5, 12),
        sample_normal(2, 3, 5, 10),
        sample_normal(1, 7, 7, 5, 8),
    )


@pytest.mark.parametrize(
    ("shape", "window", "strides"),
    [
        ((2, 8, 8, 3), (3, 3), (2, 2)),
        ((3, 1, 5, 1), (3, 3), (2, 2)),
        ((2, 4, 7, 6, 3), (1, 3, 3), (1, 2, 2)),
        ((2, 4, 7, 2, 3), (3, 3, 3), (1, 1, 1)),
        ((2, 4, 7, 6, 3), (3, 3, 3), (2, 2, 2)),
        ((2, 4, 7, 6, 3), (2, 2, 2), (2, 2, 2)),
    ],
)
def test_max_pool_matches_lax_with_ties_and_negative_values(shape, window, strides):
    assert_matches_reference(
        lambda x: apply_max_pool(x, window, strides),
        lambda x: pool_with_lax(x, window, strides),
        sample_normal(*shape).round() - 3,
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [((3, 5, 7), np.float32, 1e-5), ((64, 32, 32, 40), jnp.bfloat16, 1e-2)],
)
def test_biases_and_batch_norm_match_linen(shape, dtype, tolerance):
    def apply_linen_batch_norm(x, scale, bias):
        params = {"params": {"scale": scale, "bias": bias}}
        return nn.BatchNorm(False, epsilon=1e-3).apply(
            params | {"batch_stats": {"mean": bias, "var": scale}}, x, mutable=True
        )[0]

    x = (2 * sample_normal(*shape)[::-1] + 3).astype(dtype)
    (scale, bias) = sample_normal(2, shape[-1])
    assert_matches_reference(add_bias, jnp.add, x, bias, tolerance=tolerance)
    assert_matches_reference(
        lambda *x: apply_batch_norm(*x, 1e-3, None)[0],
        apply_linen_batch_norm,
        x,
        scale,
        bias,
        tolerance=tolerance,
    )


@pytest.mark.parametrize("time", [1, 5])
def test_lstm_gradient_matches_autodiff(time):
    assert_matches_reference(run_lstm, scan_lstm, sample_normal(time, 3, 24), sample_normal(6, 24))


def test_reverse_gradient_is_identity_with_negated_gradient():
    x = sample_normal(5)
    function = jax.jit(
        jax.value_and_grad(lambda x, alpha: jnp.sin(reverse_gradient(x, alpha)).sum())
    )
    for alpha in (0.0, 0.3):
        value, gradient = function(x, alpha)
        np.testing.assert_allclose(value, np.sin(x).sum(), rtol=1e-5)
        np.testing.assert_allclose(gradient, -alpha * np.cos(x), rtol=1e-5)


def test_reversal_weight_equals_tanh_of_scaled_progress():
    progress = np.linspace(0, 1, 11)
    np.testing.assert_allclose(compute_reversal_weight(progress), np.tanh(5 * progress), atol=1e-6)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_cpu_rewrites_are_lowered_only_for_cpu(platform):
    gradient = jax.jit(
        jax.grad(
            lambda x, k: apply_max_pool(convolve_2d(x, k, (2, 2)), (3, 3), (2, 2)).sum(),
            argnums=(0, 1),
        )
    )
    traced = gradient.trace(sample_normal(2, 16, 16, 3), sample_normal(4, 4, 3, 8))
    operations = set(
        re.findall(r"stablehlo\.(\w+)", traced.lower(lowering_platforms=(platform,)).as_text())
    )
    assert ("gather" in operations) == (platform == "cpu")
    assert ("select_and_scatter" in operations) == (platform != "cpu")
