"""Normalising lists of numbers on the command line."""

import re
from collections.abc import Sequence
from itertools import takewhile

LIST_OPTIONS = ("--positions", "--skip-channels")
LIST_FRAGMENT = re.compile(r"([-+\d.,;\s\[\]()]|(?<=[\d.])[eE])+")
DECIMAL_COMMA_NUMBER = re.compile(r"[-+]?\d+(,\d+)?")


def split_lists(arguments: Sequence[str]) -> list[str]:
    """Split the comma-separated or quoted values of `LIST_OPTIONS` into one argument each."""
    normalized, remaining = [], list(arguments)
    while remaining:
        option, _, inline_value = (argument := remaining.pop(0)).partition("=")
        if option.replace("_", "-") not in LIST_OPTIONS:
            normalized.append(argument)
            continue
        fragments = list(takewhile(LIST_FRAGMENT.fullmatch, remaining))
        del remaining[: len(fragments)]
        tokens = re.findall(r"[^\s;\[\]()]+", " ".join([inline_value, *fragments]))
        is_decimal_list = len(tokens) > 1 and all(map(DECIMAL_COMMA_NUMBER.fullmatch, tokens))
        if option == "--positions" and is_decimal_list:
            tokens = [token.replace(",", ".") for token in tokens]  # as in 0 0,06 0,12
        normalized += [option, *(value for token in tokens for value in token.split(",") if value)]
    return normalized
