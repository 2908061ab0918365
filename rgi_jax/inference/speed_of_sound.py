"""The speed of sound: as the user gives it, and whether the echoes confirm the scale."""

import numpy as np

from rgi_jax.errors import InputError
from rgi_jax.geometry import SPEED_OF_SOUND, AnyArray, LinearArray
from rgi_jax.signal.preprocessing.arrival_errors import describe_obstructions
from rgi_jax.signal.preprocessing.pipeline import PreprocessedRecording

SPEED_RANGE = (300.0, 400.0)  # m/s: air from -50 to 120 degrees Celsius
TEMPERATURES = np.linspace(-40, 55, 96)  # degrees Celsius that are accepted
RELATIVE_HUMIDITY = 0.5
AIR_STD = 0.008  # of a speed that was not given: 5 degrees Celsius
# Without and with a given speed: 15 and 9 degrees Celsius. A larger scale error is rejected.
MAX_SCALE_ERRORS = (0.027, 0.015)
MIN_REPORTED_SCALE_ERROR = 0.006
COMMON_RATES = 1000 * np.array([8, 11.025, 16, 22.05, 24, 32, 44.1, 48, 88.2, 96, 176.4, 192])


def compute_speed_in_air(celsius: float | np.ndarray) -> np.ndarray:
    """Return metres per second in an ideal mixture of air and water vapour, at sea level."""
    vapour = (
        RELATIVE_HUMIDITY * 611.2 * np.exp(17.62 * celsius / (243.12 + celsius)) / 101_325
    )  # Magnus
    molar_mass = 0.0289647 - (0.0289647 - 0.018015) * vapour
    return np.sqrt((7 + vapour) / (5 + vapour) * 8.314463 * (273.15 + celsius) / molar_mass)


def resolve_speed(speed_of_sound: float | None, temperature: float | None) -> float:
    """Return metres per second from whichever was given, or raise `InputError`."""
    if speed_of_sound is not None and temperature is not None:
        raise InputError(
            f"give the speed of sound ({speed_of_sound:g}) or the temperature ({temperature:g}), "
            "not both."
        )
    if temperature is not None:
        if not TEMPERATURES[0] <= temperature <= TEMPERATURES[-1]:
            raise InputError(
                f"a temperature of {temperature:g} is not in degrees Celsius, -40 to 55."
            )
        return float(compute_speed_in_air(temperature))
    if speed_of_sound is not None and not SPEED_RANGE[0] <= speed_of_sound <= SPEED_RANGE[1]:
        raise InputError(
            f"a speed of sound of {speed_of_sound:g} is not that of air, "
            f"{SPEED_RANGE[0]:g} to {SPEED_RANGE[1]:g} m/s."
        )
    return SPEED_OF_SOUND if speed_of_sound is None else float(speed_of_sound)


def compute_air_fraction(length_std: float, is_speed_given: bool) -> float:
    """Return the part of a scale error due to the air, given the array's relative length error."""
    return 0.0 if is_speed_given else AIR_STD**2 / (AIR_STD**2 + length_std**2)


def create_scale_error(
    error: float, fs: float, array: AnyArray, recording: PreprocessedRecording
) -> InputError:
    """Return the error for an array that is `1 + error` times its stated size, with every cause."""
    speed = recording.speed_of_sound / (1 + error)
    rate = COMMON_RATES[np.abs(np.log(COMMON_RATES / (fs * (1 + error)))).argmin()]
    rate = rate if abs(rate / fs / (1 + error) - 1) < 0.015 else round(fs * (1 + error), -1)
    causes = [f"the sample rate is {rate:g} Hz and not {fs:g}"]
    if isinstance(array, LinearArray):
        spacing = np.median(np.diff(np.sort(array.x)))
        causes.append(f"the spacing is {spacing * (1 + error):.4f} m and not {spacing:g}")
    else:
        causes.append(f"the elements' spacing is {1 + error:.3f} times what their positions say")
    if (
        is_air := abs(error) < 0.06
        and TEMPERATURES[0] < _compute_temperature(speed) < TEMPERATURES[-1]
    ):
        causes.append(
            f"the air's temperature is {_compute_temperature(speed):z.0f} degrees Celsius"
        )
    return InputError(
        f"by the echoes the array is {_describe_error(error)}. Either {', or '.join(causes)}."
        + " No temperature of a room explains it." * (not is_air)
        + f" {describe_obstructions(recording.rank)}"
    )


def describe_scale(error: float, std: float, speed: float, is_speed_given: bool) -> list[str]:
    """Return a note on a noticeable scale error, from the air or the array's length."""
    if abs(error) < max(MIN_REPORTED_SCALE_ERROR, 3 * std):
        return []
    celsius = _compute_temperature(speed / (1 + error))
    decision = "Your speed of sound is kept." if is_speed_given else "The first is assumed."
    return [
        f"By the echoes, the air is at {celsius:z.0f} degrees Celsius, or the array is "
        f"{_describe_error(error)}. {decision}"
    ]


def _compute_temperature(speed: float) -> float:
    return float(np.interp(speed, compute_speed_in_air(TEMPERATURES), TEMPERATURES))


def _describe_error(error: float) -> str:
    return f"{abs(error):.1%} {'longer' if error > 0 else 'shorter'} than stated"
