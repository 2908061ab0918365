"""Series of names that differ by a number, such as the files of an array's channels."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from rgi_jax.errors import InputError

DIGITS = re.compile(r"(\d+)")
MAX_LISTED_ITEMS = 12  # keeps a message to one readable line


def get_natural_key(name: str) -> list[str | int]:
    """Return a case-insensitive sort key that orders 2 before 10."""
    parts = DIGITS.split(name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def mask_numbers(name: str) -> str:
    """Replace every number with 0, which gives one key for all names of a series."""
    return DIGITS.sub("0", name.casefold())


def find_counters(names: Sequence[str]) -> list[tuple[int, ...]]:
    """Return each number that varies among `names`, as its value in every name."""
    numbers = [[int(number) for number in DIGITS.findall(name)] for name in names]
    if len({len(row) for row in numbers}) > 1:
        return []
    return [column for column in zip(*numbers, strict=True) if len(set(column)) > 1]


def infer_grid_shape(names: Sequence[str]) -> tuple[int, ...]:
    """Return the shape that a sorted series fills: (2, 8) for pos1_mic1 to pos2_mic8."""
    shape = tuple(len(set(counter)) for counter in find_counters(names))
    return shape if shape and np.prod(shape) == len(names) else (len(names),)


def build_wildcard(names: Sequence[str]) -> str:
    """Return the name of a series with * for each number that varies."""
    columns = zip(*map(DIGITS.split, names), strict=True)
    return "".join(
        "*" if index % 2 and len(set(column)) > 1 else column[0]
        for index, column in enumerate(columns)
    )


def check_numbering(names: Sequence[str]) -> None:
    """Reject a gap in the numbering, which would shift every later channel by one spacing."""
    if len(counters := find_counters(names)) != 1:
        return
    steps = np.diff(counters[0])
    if np.median(steps) == 1 and (steps != 1).any():
        index = int(np.argmax(steps != 1))
        raise InputError(
            f"the numbering jumps from {names[index]} to {names[index + 1]}. "
            "Provide one response for each element, or pass --positions instead of --spacing."
        )


def format_list(items: Iterable[object]) -> str:
    """Join up to `MAX_LISTED_ITEMS` items with commas."""
    names = [str(item) for item in items]
    ellipsis = ["..."] if len(names) > MAX_LISTED_ITEMS else []
    return ", ".join(names[:MAX_LISTED_ITEMS] + ellipsis) or "none"
