"""The Radon map: a near-field delay-and-sum beamformer over range and angle."""

from rgi_jax.signal.radon.transform import ANGLES_DEG, RANGE_STEP, RANGES, radon_transform

__all__ = ["ANGLES_DEG", "RANGES", "RANGE_STEP", "radon_transform"]
