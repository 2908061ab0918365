"""The log likelihood ratio of a room's echoes against clutter alone.

The peaks are a Poisson process whose intensity is the clutter's plus one bump for each path. With
detection probabilities `q`, bumps `b` of unit integral and the clutter's intensity `c`, the ratio
is `sum over peaks of log(1 + sum over paths of q b / c) - sum over paths of q`. Each
term is weighted by its delay.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from rgi_jax.estimator.paths import compute_residuals, predict_arrivals
from rgi_jax.estimator.tuning import TUNING
from rgi_jax.geometry import AnyRoom, Array, PolygonRoom
from rgi_jax.geometry.image_sources import enumerate_surface_sequences, trace_paths
from rgi_jax.geometry.planes import compute_lengths
from rgi_jax.signal.observation import Observation, Setup
from rgi_jax.signal.peaks import DETECTION_THRESHOLD, compute_clutter_ratios

ORDER = 3
EDGE_WIDTH = 1e-3  # metres; a path through a right-angled corner is shared by two sequences


@jax.jit
def log_likelihood(room: AnyRoom, evidence: Observation) -> Float[Array, "*batch"]:
    """Return the log likelihood ratio, in nats, of `room` against a clutter-only model.

    It covers the direct sound and the paths of up to three reflections, and works under `jit`,
    `vmap` and `grad`, over any leading axes of `room`. The latency follows from the microphone's
    distance, and absorption is ignored. A peak is about 2 cm wide, so gradient ascent converges
    only from a nearby start.

    Args:
        room: A `Room` or a `PolygonRoom`, without padding.
        evidence: From `gather_evidence`. For several positions, add their log likelihoods.

    Returns:
        One value for each room of the batch.
    """
    polygon = room if isinstance(room, PolygonRoom) else room.polygon
    sequences = enumerate_surface_sequences(polygon.corners.shape[-2] + 2, ORDER)[1:]
    images, margins = trace_paths(polygon, jnp.zeros(3), sequences)
    odds, orders = _compute_peak_odds(evidence), (sequences >= 0).sum(axis=1)

    def score_room(images: Array, margins: Array, source: Array) -> Array:
        arrivals = predict_arrivals(
            evidence.setup, images.T, compute_lengths(source), jnp.zeros(())
        )
        echoes = _score_arrivals(
            evidence, odds, *arrivals, jax.nn.sigmoid(margins / EDGE_WIDTH), orders
        )
        return echoes + _score_direct_sound(evidence.setup, source)

    return jnp.vectorize(score_room, signature="(n,3),(n),(3)->()")(
        images, margins, polygon.microphone
    )


def _compute_peak_odds(observation: Observation) -> Float[Array, "peaks"]:
    """Return how much likelier each peak is as an echo than as clutter, per metre of delay."""
    peaks, setup = observation
    # Clutter is mostly echoes of higher order, whose number grows with the cube of the delay.
    densities = TUNING.clutter_density * (1 + peaks.delays) ** 2
    clarity = jnp.minimum(compute_clutter_ratios(peaks) / DETECTION_THRESHOLD, TUNING.max_clarity)
    clarity = jnp.where(peaks.is_detected, clarity, jnp.minimum(clarity, 1) ** 2)
    loudness = peaks.strengths / (peaks.strengths + TUNING.weak_strength)
    # A direction has two degrees of freedom, along each of which clutter is uniform.
    resolution = jnp.maximum(setup.cosine_weights[:2] / TUNING.cosine_width, 1).prod()
    return (peaks.delays > 0) * clarity * loudness * resolution / densities


def _score_arrivals(
    observation: Observation,
    odds: Float[Array, "peaks"],
    delays: Float[Array, "paths"],
    cosines: Float[Array, "3 paths"],
    visibility: Array,
    orders: Int[np.ndarray, "paths"],
) -> Float[Array, ""]:
    """Return the log likelihood ratio of predicted arrivals."""
    along, lateral = compute_residuals(observation, delays, cosines)
    variances = (TUNING.roughness * (1 + TUNING.order_growth * (orders - 1))).astype("f4") ** 2
    detection = visibility * (delays < observation.setup.max_delay) * TUNING.detection**orders
    costs = along / variances + lateral / TUNING.cosine_width**2
    # Student's t, since one wall's error displaces all of its echoes.
    bumps = 1 / (1 + costs / 6) ** 3
    ratios = odds * (bumps @ (detection / np.sqrt(2 * np.pi * variances)))
    # Late matches count less, since a wrong room can match them by way of the right one's images.
    gains = jnp.log1p(ratios) / (1 + observation.peaks.delays / TUNING.delay_scale)
    return gains.sum() - (detection / (1 + delays.clip(0) / TUNING.delay_scale)).sum()


def _score_direct_sound(setup: Setup, source: Float[Array, "3"]) -> Array:
    """Return the log likelihood of the direct sound's direction and curvature, and its latency."""
    distance = compute_lengths(source)
    _, cosines = predict_arrivals(setup, source, distance, jnp.zeros(()))
    squares = jnp.append(
        (setup.cosine_weights * (cosines - setup.direct_cosines)) ** 2,
        ((1 / distance - setup.curvature) / setup.curvature_std) ** 2,
    )
    freedom = TUNING.degrees_of_freedom
    latency = (distance - setup.zero_latency_distance) / TUNING.zero_latency
    spike = jnp.log1p(TUNING.spike_odds * jnp.exp(-(latency**2) / 2))
    return spike - (freedom + 1) / 2 * jnp.log1p(squares / freedom).sum()
