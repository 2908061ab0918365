"""How a chain chooses among scored candidates, and how the choice is supervised."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int, PRNGKeyArray

from rgi_jax.geometry import Array

EXCLUDED = -30.0  # added to the logit of a candidate that is impossible


class Step(NamedTuple):
    """The settings of one iteration of one chain.

    Attributes:
        key: For sampling.
        temperature: 1 samples each distribution, and 0 takes its mode.
        anchor: The position whose first-order delays stay fixed when the walls move along.
        teacher_forcing: In training, the probability that a choice is steered to the truth.
    """

    key: PRNGKeyArray
    temperature: Float[Array, "*batch"]
    anchor: Int[Array, "*batch"]
    teacher_forcing: Float[Array, "*batch"]


def perturb_logits(
    step: Step, salt: int, logits: Float[Array, "*batch candidates"], log_kernel: Array | None
) -> Float[Array, "*batch candidates"]:
    """Return logits whose maximum is a sample at the step's temperature."""
    shape = (*logits.shape[:-1], logits.shape[-1] + 1)
    uniform = jax.random.uniform(jax.random.fold_in(step.key, salt), shape, minval=1e-7)
    scores = jax.lax.stop_gradient(logits) - step.temperature * jnp.log(-jnp.log(uniform[..., 1:]))
    if log_kernel is None:
        return scores
    return scores + 5 * (uniform[..., :1] < step.teacher_forcing) * log_kernel


def compute_log_kernel(
    errors: Array, tolerance: Array | float, weight: Array | float = 1.0
) -> Array:
    """Return the log credit of a candidate that is `errors` off. A tail guides far candidates."""
    squares = (errors / tolerance) ** 2
    return jnp.log(weight * jnp.exp(-squares / 2) + 1e-3 / (1 + squares / 25) + 1e-8)


def compute_choice_loss(logits: Array, log_kernel: Array) -> Array:
    """Return the negative logarithm of the expected credit of a sampled candidate."""
    return jax.nn.logsumexp(logits, axis=-1) - jax.nn.logsumexp(logits + log_kernel, axis=-1)
