"""Detection of tracers, so that validation and fast paths apply only to concrete values."""

import jax


def is_concrete(*trees: object) -> bool:
    """Return whether no leaf of `trees` is a tracer."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
