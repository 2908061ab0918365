"""Chunked execution, in threads or in a loop, equals a single call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rgi_jax._runtime.batches import map_in_chunks

VALUES, KEYS = np.arange(7.0, dtype=np.float32), jax.random.split(jax.random.key(0), 7)
SCALES = np.array([1.0, -2.0], np.float32)


def compute_noisy_powers(rows, scales, power):
    values, keys = rows
    table = scales[:, None] * values**power + jax.vmap(jax.random.normal)(keys)
    return {"table": table, "positive": table > 0}


def run_in_chunks(values):
    return map_in_chunks(
        compute_noisy_powers, (values, KEYS), (SCALES,), (2,), cpu_chunk_size=3, axis=1
    )["table"]


@pytest.mark.parametrize("run", [run_in_chunks, jax.jit(run_in_chunks)], ids=["threads", "loop"])
def test_chunk_size_need_not_divide_the_row_count(run):
    expected = compute_noisy_powers((VALUES, KEYS), SCALES, 2)["table"]
    np.testing.assert_allclose(run(VALUES), expected, atol=1e-5)


def test_overlapping_rows_count_once_in_the_gradient():
    gradient = jax.grad(lambda values: run_in_chunks(values).sum())(jnp.asarray(VALUES))
    np.testing.assert_allclose(gradient, 2 * VALUES * SCALES.sum())
    np.testing.assert_allclose(
        jax.jacfwd(run_in_chunks)(jnp.asarray(VALUES)).sum(axis=(0, 1)), gradient
    )
