"""The user's options, as passed to every format reader."""

from typing import NamedTuple

from rgi_jax.errors import InputError
from rgi_jax.io.readers.array_spec import ArraySpec


class ReadOptions(NamedTuple):
    """The options of `read_measurement`, with the three array options merged in `array_spec`."""

    fs: float | None = None
    variable: str | None = None
    measurement: int | None = None
    array_spec: ArraySpec = None

    @property
    def has_spacing(self) -> bool:
        return isinstance(self.array_spec, float)

    @property
    def element_count(self) -> int | None:
        """The number of user-specified positions, if there are any."""
        return getattr(self.array_spec, "channels", None)

    def reject_options(self, *names: str, reason: str) -> None:
        """Raise `InputError` if one of the named options is set, instead of ignoring it."""
        for name in names:
            if (value := getattr(self, name)) is not None:
                raise InputError(f"--{name} {value} does not apply: {reason}. Omit --{name}.")

    def select_measurement(self, count: int, description: str = "") -> int:
        """Return the index of the requested measurement. It is optional only if `count` is 1."""
        index = self.measurement or 0
        if not 0 <= index < count or (self.measurement is None and count > 1):
            if count == 1:
                raise InputError(
                    f"the file holds one measurement{description}. Omit --measurement {index}."
                )
            raise InputError(
                f"the file holds {count} measurements{description}. "
                f"Select one with --measurement, from 0 to {count - 1}."
            )
        return index
