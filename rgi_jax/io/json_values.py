"""Parse JSON files and validate their values, with errors that name the key and the value."""

import json
import math
import re
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from rgi_jax.errors import InputError
from rgi_jax.io.checks import check_file
from rgi_jax.io.limits import MAX_TEXT_BYTES

PATH_STEP = re.compile(r"\.(\w+)|\[(\d+|\.\.\.)\]")  # in msgspec's "$.echoes[0].distance"


def read_json(path: Path) -> Any:
    """Parse the JSON file at `path`, or raise `InputError`."""
    check_file(path, MAX_TEXT_BYTES)
    try:
        # Unlike msgspec's decoder, this accepts the byte order marks that Windows editors write.
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"the file is not one JSON object ({error}).") from error


def convert_value(value: Any, target_type: Any, key: str = "") -> Any:
    """Convert parsed JSON to `target_type`.

    Args:
        value: The parsed JSON.
        target_type: A type that msgspec supports.
        key: The path of `value` in its file, such as "walls.back".

    Raises:
        InputError: If `value` does not match `target_type`, or contains a non-finite number.
    """
    try:
        converted = msgspec.convert(value, target_type)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$")
        for field_name, index in PATH_STEP.findall(path):
            if index == "...":  # msgspec does not name a dictionary's key
                break
            value = value[field_name or int(index)]
            key += f".{field_name}" if field_name else f"[{index}]"
        if missing := re.fullmatch(r"Object missing required field `(\w+)`", cause):
            raise_missing_key(f"{key}.{missing[1]}")
        raise_invalid_value(key, value, cause[0].lower() + cause[1:].replace("`", ""))
    except OverflowError:
        raise_invalid_value(key, value, "number out of range")
    _check_finite(msgspec.to_builtins(converted), key)
    return converted


def raise_missing_key(key: str) -> NoReturn:
    raise InputError(f"the file is not a room: it has no {key.lstrip('.')!r}.")


def raise_invalid_value(key: str, value: Any, cause: str) -> NoReturn:
    subject = repr(key.lstrip(".")) if key else "the file is not a room: its content"
    raise InputError(f"{subject} is {value!r:.40}: {cause}.")


def _check_finite(value: Any, key: str) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise_invalid_value(key, value, "expected a finite number")
    elif isinstance(value, dict):
        for name, item in value.items():
            _check_finite(item, f"{key}.{name}")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            _check_finite(item, f"{key}[{index}]")
