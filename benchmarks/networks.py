"""The paper's table for its own network, and what the shipped one adds to the default method."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal
from unittest.mock import patch

import tyro

from benchmarks._examples import CONDITIONS, format_score_rows, generate_examples
from benchmarks.harness import print_table
from data_builders import CONFIGS
from rgi_jax.evaluation import error_table, evaluate
from rgi_jax.inference import search_method
from rgi_jax.solver.solve import find_modes

Table = Literal["paper", "gain"]


def format_paper_table(rooms: int) -> str:
    """Evaluate both packaged networks on the first `rooms` of the `paper` test split."""
    split = list(generate_examples(replace(CONFIGS["paper"], rooms=(1, 1, rooms))))
    return error_table(
        {name: evaluate(split, "crnn", checkpoint=name)["crnn"] for name in ("paper", "shipped")}
    )


def measure_network_gain(rooms: int, seed: int) -> Iterator[dict[str, object]]:
    """Compare on weak reflections in clutter, where the search fails most often."""
    office = list(generate_examples(replace(CONDITIONS["office"], rooms=(1, 1, rooms), seed=seed)))
    yield from format_score_rows("office, with the network", evaluate(office, "hybrid"))
    with patch.object(
        search_method, "find_modes", lambda posterior, *_, **rest: find_modes(posterior, **rest)
    ):
        yield from format_score_rows("office, without", evaluate(office, "hybrid"))


def print_tables(
    tables: tuple[Table, ...] = ("paper", "gain"),
    test_rooms: int = 200,
    rooms: int = 15,
    seed: int = 1,
) -> None:
    """Print the tables.

    Args:
        tables: The tables to print.
        test_rooms: The number of test rooms for the paper's table.
        rooms: The number of rooms for the network's gain.
        seed: The seed of those rooms.
    """
    if "paper" in tables:
        print(f"\n### The paper's table\n\n{format_paper_table(test_rooms)}", flush=True)
    if "gain" in tables:
        print_table(
            f"With and without the network, on {rooms} rooms", measure_network_gain(rooms, seed)
        )


def main() -> None:
    tyro.cli(print_tables)


if __name__ == "__main__":
    main()
