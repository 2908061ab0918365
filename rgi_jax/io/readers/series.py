"""Grouping the files of a directory into series with one file for each channel."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable
from fnmatch import fnmatch
from itertools import takewhile
from pathlib import Path

from rgi_jax.errors import InputError
from rgi_jax.io.readers.names import DIGITS, format_list, mask_numbers

# The word before a number in a file name, as in mic3_take2.wav.
CHANNEL_WORD = re.compile(r"(mic(rophone)?|ch(an(nel)?)?|speaker|spk|input|track)[\W_]*$", re.I)
TAKE_WORD = re.compile(r"(take|rep(eat)?|run|trial|pos(ition)?|meas(urement)?)[\W_]*$", re.I)


def group_series(paths: list[Path]) -> list[list[Path]]:
    """Group the `paths` whose names differ only in their numbers."""
    return _group_by(paths, lambda path: (mask_numbers(path.stem), path.suffix.lower()))


def check_single_series(paths: list[Path], element_count: int | None) -> None:
    """Reject several takes or series, and suggest the pattern that selects one of them."""
    if len(group_series(paths)) == len(paths) or _has_unique_leading_numbers(paths):
        return  # such as left, centre, right, or "1 woofer", "2 tweeter"
    if len(takes := _group_takes(paths, element_count)) == 1:
        return
    best = max(takes, key=lambda take: (len(take) == element_count, len(take)))
    if len(best) == 1:
        raise InputError(
            "the directory holds several takes of a channel, and no pattern selects one take: "
            f"{format_list(path.name for path in paths)}. Move each take to its own directory."
        )
    patterns = format_list(f"{_build_pattern(take)} ({len(take)})" for take in takes)
    raise InputError(
        f"the directory holds several takes or series of files: {patterns}. Select one with a "
        f'file for each channel, as in --variable "{_build_pattern(best)}", or pass '
        '--variable "*" if every file is a separate channel.'
    )


def filter_by_pattern(paths: list[Path], pattern: str, element_count: int | None) -> list[Path]:
    """Return the suggested series `pattern`, or the names that match it as a glob or a prefix."""

    def is_match(path: Path) -> bool:
        rest = path.stem.removeprefix(pattern)
        is_numbered = rest != path.stem and DIGITS.fullmatch(rest.strip("_- ()"))
        return bool(is_numbered) or fnmatch(path.name, pattern) or fnmatch(path.stem, pattern)

    # As a glob, mic*.wav would also match mic1_old.wav.
    groups = [*group_series(paths), *_group_takes(paths, element_count)]
    series_by_pattern = {_build_pattern(group): group for group in groups}
    if not (matches := series_by_pattern.get(pattern) or list(filter(is_match, paths))):
        raise InputError(
            f"--variable {pattern!r} matches none of {format_list(series_by_pattern)}."
        )
    return matches


def _group_by(paths: list[Path], key: Callable[[Path], Hashable]) -> list[list[Path]]:
    groups = defaultdict(list)
    for path in paths:
        groups[key(path)].append(path)
    return list(groups.values())


def _split_fields(path: Path) -> list[str]:
    """Split the stem into alternating text and number fields."""
    return DIGITS.split(path.stem)


def _has_unique_leading_numbers(paths: list[Path]) -> bool:
    """Return whether every name starts with the same text, followed by a different number."""
    fields = [_split_fields(path) for path in paths]
    if any(len(row) < 2 or row[0].casefold() != fields[0][0].casefold() for row in fields):
        return False
    return len({int(row[1]) for row in fields}) == len(paths)


def _group_takes(paths: list[Path], element_count: int | None) -> list[list[Path]]:
    """Group `paths` so that only the field that identifies the channel varies within a group."""
    groups = _group_by(paths, lambda path: (len(_split_fields(path)), path.suffix.lower()))
    return [take for group in groups for take in _split_takes(group, element_count)]


def _split_takes(paths: list[Path], element_count: int | None) -> list[list[Path]]:
    fields = {path: [field.casefold() for field in _split_fields(path)] for path in paths}
    columns = list(zip(*fields.values(), strict=True))

    def score_channel_column(index: int) -> tuple[int | bool, ...]:
        value_count = len(set(columns[index]))
        word = columns[index - 1][0] if index % 2 else ""
        return (
            value_count > 1,
            bool(CHANNEL_WORD.search(word)),
            value_count == element_count,
            not TAKE_WORD.search(word),
            value_count,
        )

    channels = columns[max(range(len(columns)), key=score_channel_column)]
    # A field that the channel determines, such as its position, does not distinguish takes.
    take_indices = [
        index
        for index, column in enumerate(columns)
        if len(set(zip(channels, column, strict=True))) > len(set(channels))
    ]
    if not take_indices:
        return group_series(paths)
    return _group_by(paths, lambda path: tuple(fields[path][index] for index in take_indices))


def _build_pattern(paths: list[Path]) -> str:
    """Return the common name of `paths`, with * for each field that varies."""
    parts = []
    for index, column in enumerate(zip(*map(_split_fields, paths), strict=True)):
        if len({field.casefold() for field in column}) == 1:
            parts.append(column[0])
        else:
            parts.append("*" if index % 2 else f"*{_find_common_suffix(column)}")
    return "".join(parts) + paths[0].suffix


def _find_common_suffix(texts: tuple[str, ...]) -> str:
    characters_from_end = zip(*map(reversed, texts), strict=False)
    common = takewhile(lambda characters: len(set(characters)) == 1, characters_from_end)
    return "".join(characters[0] for characters in common)[::-1]
