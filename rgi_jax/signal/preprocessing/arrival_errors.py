"""Diagnosis of direct-sound arrival times that the array's geometry cannot explain."""

import numpy as np
from jaxtyping import Float

from rgi_jax.errors import InputError
from rgi_jax.signal.preprocessing.channel_outliers import build_quadratic_basis
from rgi_jax.signal.preprocessing.layout import Layout
from rgi_jax.signal.preprocessing.skew import POSITION_ERROR, Lags, estimate_anisotropy
from rgi_jax.signal.preprocessing.validation import create_onset_error
from rgi_jax.signal.preprocessing.wavefront import SOURCE_DISTANCE_RANGE, Wavefront

MAX_UNROUNDED_SCATTER = 0.15  # samples; shifts by whole samples leave 0.29
MAX_BROADSIDE_DISTANCE = 3.5  # metres; a farther source is seldom broadside to within a sample
MIN_CURVATURE_Z_SCORE = 8.0  # more than rounding to whole samples can produce
MAX_ANISOTROPY = 0.3  # rooms reach about 0.2; peak alignment adds the source's direction cosine
MAX_SCALE_FACTOR = 150  # positions in centimetres give up to 100


def are_arrivals_simultaneous(
    layout: Layout, arrivals: Float[np.ndarray, "channels"], metres_per_sample: float
) -> bool:
    """Return whether most `arrivals`, in metres of path, are equal to about one sample."""
    deviation = np.quantile(np.abs(arrivals - np.median(arrivals)), 0.7)
    return bool(deviation <= min(metres_per_sample, 0.12 * layout.aperture))


def check_peak_alignment(
    layout: Layout,
    arrivals: Float[np.ndarray, "channels"],
    wavefront: Wavefront,
    metres_per_sample: float,
    lags: Lags | None,
) -> None:
    """Raise `InputError` if simultaneous `arrivals` result from shifting each channel to its peak.

    A distant broadside source also gives simultaneous arrivals. Alignment differs in that it shifts
    the reverberation too, which then has a mean direction, and in that the wavefront is flatter
    than any room allows or has the scatter of whole-sample shifts.
    """
    if layout.rank == 1:
        if wavefront.curvature > MIN_CURVATURE_Z_SCORE * wavefront.curvature_std:
            return
        max_scatter = max(MAX_UNROUNDED_SCATTER * metres_per_sample, POSITION_ERROR)
        is_rounded = wavefront.scatter > max_scatter and np.ptp(arrivals) < 1.1 * metres_per_sample
        max_distance = MAX_BROADSIDE_DISTANCE if is_rounded else SOURCE_DISTANCE_RANGE[1]
        if wavefront.curvature + 2.5 * wavefront.curvature_std < 1 / max_distance:
            raise _create_alignment_error(layout)
    if lags is not None and estimate_anisotropy(lags) > MAX_ANISOTROPY:
        raise _create_alignment_error(layout)


def create_wavefront_error(
    layout: Layout,
    arrivals: Float[np.ndarray, "channels"],
    tolerance: float,
    metres_per_sample: float,
    speed_of_sound: float,
) -> InputError:
    """Return the error for `arrivals`, in metres, that fit no wavefront within `tolerance`.

    Its message lists every cause that is consistent with the residuals.
    """
    spread = np.ptp(arrivals)
    exceeds_aperture = spread > layout.aperture + tolerance
    if are_arrivals_simultaneous(layout, arrivals, metres_per_sample) and not exceeds_aperture:
        return _create_alignment_error(layout)
    points = layout.points
    basis = build_quadratic_basis(points)
    coefficients = np.linalg.lstsq(basis, arrivals)[0]
    scale = np.linalg.norm(coefficients[1:-1] + 2 * coefficients[-1] * points, axis=1).max()
    max_residual = np.abs(basis @ coefficients - arrivals).max()
    is_smooth = max_residual <= max(tolerance, 0.03 * spread)
    if is_smooth and len(points) > basis.shape[1] and scale < MAX_SCALE_FACTOR:
        return InputError(
            "the spacing conflicts with the direct sound, which crosses the array as if it were "
            f"about {scale:.3g} times as large. Check the spacing or positions, which are in "
            "metres, the channels' order, and the sample rate. "
            + describe_obstructions(layout.rank)
        )
    if exceeds_aperture:
        return create_onset_error(spread / speed_of_sound, layout.aperture / speed_of_sound)
    return InputError(
        f"the direct sound's arrival times fit no wavefront to within {100 * tolerance:.1f} cm: "
        "the channels are shuffled, the positions are wrong or not in metres, the channels' "
        "latency differs or each was aligned to its own peak, or files of different measurements "
        f"are mixed. {describe_obstructions(layout.rank)}"
    )


def describe_obstructions(rank: int) -> str:
    """Return a sentence on the acoustic causes of an apparent scale error, for `Layout.rank`."""
    sphere = ", or if the elements are on a rigid sphere instead of in free air" if rank > 1 else ""
    return f"This also happens if something blocks the direct path or it was cut off{sphere}."


def _create_alignment_error(layout: Layout) -> InputError:
    return InputError(
        f"the direct sound is simultaneous across the array's {layout.aperture:.3g} m, which its "
        "geometry and the reflections exclude: each channel was aligned to its own peak, or that "
        "sound is electrical crosstalk. Export the responses with one timing reference, and "
        "without removing their delays."
    )
