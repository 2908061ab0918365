"""Detection of a cyclic shift between the channels and the array's elements.

A line shifted by one or two channels looks like a displaced line with faulty end channels, so the
order is tested before outliers are excluded. A shift of a uniform ring is a rotation, which cannot
be detected.
"""

import numpy as np
from jaxtyping import Bool, Float

from rgi_jax.errors import InputError
from rgi_jax.signal.preprocessing.channel_outliers import build_quadratic_basis
from rgi_jax.signal.preprocessing.layout import Layout, compute_layout, compute_separations
from rgi_jax.signal.preprocessing.skew import REVERBERATION_INTERVAL
from rgi_jax.signal.preprocessing.validation import Segment
from rgi_jax.signal.preprocessing.wavefront import PRIOR_SCATTER, fit_wavefront

MIN_LOG_LIKELIHOOD_RATIO = 9.0  # nats in favour of a shifted order, at which it is reported
MIN_SCATTER_RATIO = 1.5  # with many channels, correlated errors would reach that ratio alone
MAX_INLIER_SCATTER_RATIO = 2.0  # a shifted order must fit about as well as excluding outliers does
COHERENCE_BAND = (0.5, 1.4)  # wavenumber times spacing; diffuse neighbours have a coherence of 0.85
COHERENCE_STD = 0.05  # the smallest error of a coherence that is estimated from one response
# The stated order's coherence error over the shifted order's must exceed the first, and 1 plus the
# second over the squared channel count. In symmetric rooms, correct orders use 60% of it.
MIN_COHERENCE_ERROR_RATIO, SMALL_ARRAY_MARGIN = 1.5, 100
MIN_BIN_COUNT = 20  # in that band; fewer frequencies give no usable coherence


def check_channel_order(
    segment: Segment,
    fs: float,
    speed_of_sound: float,
    arrivals: Float[np.ndarray, "active"],
    is_inlier: Bool[np.ndarray, "active"],
    tolerance: float,
) -> None:
    """Reject responses that fit the array much better after a cyclic shift of the channels.

    Args:
        segment: The active channels.
        fs: Their sample rate in hertz.
        speed_of_sound: In metres a second.
        arrivals: Their direct sound's times in `segment`, as metres of path.
        is_inlier: Which of them fit one wavefront in the stated order.
        tolerance: The largest residual of an inlier, in metres.

    Raises:
        InputError: If the order is shifted. The message gives the correct order.
    """
    count = len(segment.all_elements)
    shift = _estimate_shift_from_coherence(segment, speed_of_sound / fs, fs, arrivals, tolerance)
    if shift := shift or _estimate_shift_from_arrivals(segment, arrivals, is_inlier, tolerance):
        raise InputError(
            f"the channel order is shifted by {min(shift, count - shift)}: the responses fit the "
            f"array best in the order {_format_range(shift, count - 1)}, then "
            f"{_format_range(0, shift - 1)} (counting from 0). Reorder the channels, or list the "
            "positions in the order in which they were recorded."
        )


def _estimate_shift_from_coherence(
    segment: Segment,
    metres_per_sample: float,
    fs: float,
    arrivals: Float[np.ndarray, "active"],
    tolerance: float,
) -> int:
    """Return the channel at which a line starts, if its last and first channels are neighbours.

    The reverberation shows this even for a broadside source, whose arrival times are symmetric.
    """
    elements, order = segment.all_elements, np.argsort(segment.channels)
    if segment.layout.rank > 1 or len(order) < len(elements):
        return 0
    spacing = np.linalg.norm(np.diff(elements, axis=0), axis=1).max()
    if abs(arrivals[order[0]] - arrivals[order[-1]]) > spacing + tolerance:
        return 0
    onset = arrivals.max() / metres_per_sample
    start, stop = (round(onset + seconds * fs) for seconds in REVERBERATION_INTERVAL)
    tail = segment.samples[order, start:stop]
    phases = 2 * np.pi * spacing * np.fft.rfftfreq(max(tail.shape[1], 1), metres_per_sample)
    in_band = (phases > COHERENCE_BAND[0]) & (phases < COHERENCE_BAND[1])
    if in_band.sum() < MIN_BIN_COUNT:
        return 0
    # The weights compensate for spreading, so that no single reflection dominates.
    spectra = np.fft.rfft(tail * (0.01 * fs + np.arange(tail.shape[1])))[:, in_band]
    spectra /= np.linalg.norm(spectra, axis=1, keepdims=True) + 1e-30
    coherence = np.abs((spectra @ spectra.conj().T).real)
    indices = np.arange(len(order))
    shift = int(coherence[indices, indices - 1].argmin())
    if shift == 0:
        return 0
    stated_error, shifted_error = (
        _measure_coherence_error(coherence, compute_separations(positions) / spacing, shift)
        for positions in (elements, np.roll(elements, shift, axis=0))
    )
    min_ratio = max(MIN_COHERENCE_ERROR_RATIO, 1 + SMALL_ARRAY_MARGIN / len(order) ** 2)
    if stated_error < min_ratio * shifted_error:
        return 0
    return shift if _measure_scatter(segment, arrivals, shift)[1] <= tolerance else 0


def _measure_coherence_error(
    coherence: Float[np.ndarray, "channels channels"],
    separations: Float[np.ndarray, "channels channels"],
    shift: int,
) -> float:
    """Fit coherence as a function of separation; return the error of the pairs that `shift` moves.

    `separations` are in units of the spacing.
    """
    first, second = np.triu_indices(len(coherence), 1)
    basis = np.vander(1 / (2 + separations[first, second]), 4)
    values = coherence[first, second]
    errors = values - basis @ np.linalg.lstsq(basis, values)[0]
    return float(np.mean(errors[(first < shift) & (second >= shift)] ** 2) + COHERENCE_STD**2)


def _estimate_shift_from_arrivals(
    segment: Segment,
    arrivals: Float[np.ndarray, "active"],
    is_inlier: Bool[np.ndarray, "active"],
    tolerance: float,
) -> int:
    """Return the channel of element 0, if a shift significantly improves the wavefront's fit."""
    elements, noise_std = segment.all_elements, _get_noise_std(segment.layout)
    basis = build_quadratic_basis(segment.layout.points)
    stated_error = (basis @ np.linalg.lstsq(basis, arrivals)[0] - arrivals).std()
    if np.hypot(stated_error, noise_std) < MIN_SCATTER_RATIO * noise_std:
        return 0  # even an exact fit would not be significantly better
    # A linear fit ranks all shifts at once; only the best one gets a spherical fit.
    indices = (segment.channels - np.arange(len(elements))[:, None]) % len(elements)
    bases = build_quadratic_basis(compute_layout(elements).points)[indices]
    predictions = bases @ (np.linalg.pinv(bases) @ arrivals[:, None])
    errors = np.hypot((predictions[..., 0] - arrivals).std(axis=1), noise_std)
    shift = int(errors.argmin())
    if errors[0] < MIN_SCATTER_RATIO * errors[shift]:
        return 0
    scatter, max_residual = _measure_scatter(segment, arrivals, shift)
    stated = fit_wavefront(segment.layout, arrivals)
    ratio = np.hypot(stated.scatter, noise_std) / scatter
    is_significant = stated.degrees_of_freedom * np.log(ratio) >= MIN_LOG_LIKELIHOOD_RATIO
    if max_residual > tolerance or ratio < MIN_SCATTER_RATIO or not is_significant:
        return 0
    if is_inlier.any():
        inlier_scatter, _ = _measure_scatter(
            segment.select_channels(is_inlier), arrivals[is_inlier]
        )
        if scatter > MAX_INLIER_SCATTER_RATIO * inlier_scatter:
            return 0
    return shift


def _measure_scatter(
    segment: Segment, arrivals: Float[np.ndarray, "active"], shift: int = 0
) -> tuple[float, float]:
    """Return the RMS residual, with the noise added, and the largest, if `shift` is undone."""
    layout = compute_layout(np.roll(segment.all_elements, shift, axis=0)[segment.channels])
    wavefront = fit_wavefront(layout, arrivals)
    max_residual = np.abs(wavefront.predict_arrivals(layout.elements) - arrivals).max()
    return float(np.hypot(wavefront.scatter, _get_noise_std(layout))), float(max_residual)


def _get_noise_std(layout: Layout) -> float:
    return max(PRIOR_SCATTER, layout.position_std)


def _format_range(first: int, last: int) -> str:
    return str(first) if first == last else f"{first} to {last}"
