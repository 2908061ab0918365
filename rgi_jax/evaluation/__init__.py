"""Evaluation of methods on rooms with ground truth."""

from rgi_jax.evaluation.examples import (
    PAPER_ARRAY,
    Example,
    simulated_examples,
    split_examples,
    true_result,
)
from rgi_jax.evaluation.running import METHODS, Evaluation, evaluate, infer_measurement
from rgi_jax.evaluation.tables import error_rows, error_table

__all__ = [
    "METHODS",
    "PAPER_ARRAY",
    "Evaluation",
    "Example",
    "error_rows",
    "error_table",
    "evaluate",
    "infer_measurement",
    "simulated_examples",
    "split_examples",
    "true_result",
]
