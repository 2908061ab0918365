"""Stored programs save tracing, and never change a result."""

from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

from rgi_jax._runtime import programs
from rgi_jax._runtime.compiled import jit_with_stored_trace, use_cpu_float32

GAINS = (2.0, 1.0)
VALUES = np.arange(3, dtype=np.float32)
traced = []


class Inner(NamedTuple):
    total: jax.Array


class Outer(NamedTuple):
    values: jax.Array
    inner: Inner


def compute_powers(values, offset, power) -> tuple[Outer, jax.Array]:
    traced.append(power)
    raised = GAINS[0] * values**power + GAINS[1] * offset
    return Outer(raised, Inner(raised.sum())), values


def is_traced_again(values=VALUES, power=2):
    """Call a new `jit_with_stored_trace` wrapper, check its result, and return if it traced."""
    traced.clear()
    outputs, _ = jit_with_stored_trace(compute_powers, static_argnames="power")(values, 1.0, power)
    np.testing.assert_allclose(outputs.values, GAINS[0] * values**power + GAINS[1])
    np.testing.assert_allclose(outputs.inner.total, outputs.values.sum())
    return bool(traced)


@contextmanager
def use_cache_directory(directory):
    previous_directory = jax.config.jax_compilation_cache_dir
    compilation_cache.set_cache_dir(directory and str(directory))
    try:
        yield
    finally:
        compilation_cache.set_cache_dir(previous_directory)
        compilation_cache.reset_cache()


@pytest.fixture
def program_path(tmp_path):
    with use_cache_directory(tmp_path):
        assert is_traced_again()
        yield next(tmp_path.glob("*/compute_powers-*"))


def test_program_is_retraced_only_if_its_cache_key_changes(program_path, monkeypatch):
    assert not is_traced_again(VALUES + 1)
    assert is_traced_again(power=3) and is_traced_again(VALUES[:2])
    with jax.enable_x64(True):
        assert is_traced_again() and not is_traced_again()
    monkeypatch.setitem(globals(), "GAINS", GAINS[::-1])
    assert is_traced_again()
    monkeypatch.setattr(programs, "SOURCE_HASH", "another release")
    assert is_traced_again() and not is_traced_again()


def test_cache_key_includes_constants_of_imported_modules(monkeypatch):
    from rgi_jax.solver import posterior, prior

    original = sorted(programs._iter_constants(posterior.__name__))
    monkeypatch.setattr(prior, "HOMES", prior.HOMES._replace(height=9.0))
    assert sorted(programs._iter_constants(posterior.__name__)) != original


@pytest.mark.parametrize("corrupt", [lambda b: b[:-9], lambda b: b[:99] + bytes(9) + b[108:]])
def test_corrupted_program_is_replaced(program_path, corrupt):
    program_path.write_bytes(corrupt(program_path.read_bytes()))
    assert is_traced_again() and not is_traced_again()


def test_unwritable_cache_is_unchanged(program_path):
    program_path.unlink()
    program_path.mkdir()
    assert is_traced_again() and is_traced_again()
    assert list(program_path.parent.iterdir()) == [program_path]


def test_nothing_is_stored_without_a_cache(monkeypatch):
    monkeypatch.setattr(programs, "_write_atomically", lambda *_: pytest.fail("a file was written"))
    with use_cache_directory(None):
        assert is_traced_again() and is_traced_again()


def test_the_host_computes_in_single_precision():
    with jax.enable_x64(True), use_cpu_float32():
        values = jax.device_put(np.ones(2))
    assert (values.dtype, values.device.platform) == (np.float32, "cpu")
