"""Constraints, path prediction and refinement of a scene, as pure JAX functions."""
