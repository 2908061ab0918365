"""The simulated examples that the speed and network benchmarks share."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import rgi_jax as rgi
from data_builders import DataConfig, generation
from rgi_jax.evaluation import Evaluation, Example, simulated_examples, true_result
from rgi_jax.geometry import AnyArray
from rgi_jax.simulation import HOME, HOME_BENCH, HOME_WALL, STUDY, Setting

IDEAL = DataConfig("benchmark", samples=4800)
DEVICE = rgi.Effects()
FURNITURE = replace(DEVICE, furniture=(1.0, 1.0))
# Absorption is lower than in the paper, since the effects attenuate the high band further.
REFLECTIVE = rgi.RoomPrior(absorption=(0.05, 0.7))
HALL = replace(
    REFLECTIVE, back=(0.3, 3), side=(2, 6), front=(5, 12), height=(2.6, 6), tilt_deg=8, yaw_deg=25
)
SOUNDBAR = replace(IDEAL, prior=REFLECTIVE, effects=DEVICE, order=6)

CONDITIONS = {
    "paper": IDEAL,
    "shoebox": replace(IDEAL, prior=rgi.RoomPrior(tilt_deg=0)),
    "soundbar": SOUNDBAR,
    "furnished": replace(SOUNDBAR, effects=FURNITURE),
    "office": replace(
        SOUNDBAR,
        prior=replace(REFLECTIVE, yaw_deg=20),
        effects=replace(FURNITURE, wall_loss_db=(10, 10), dead_walls=1),
    ),
    "casual": replace(
        SOUNDBAR,
        prior=replace(REFLECTIVE, microphone_z=(-0.2, 0.7)),
        effects=replace(DEVICE, latency=(0, 0.02)),
    ),
    "short-array": replace(
        SOUNDBAR, array=tuple(rgi.LinearArray.uniform(8, 0.08).x), fs=44_100, samples=4410
    ),
    "large": replace(SOUNDBAR, prior=HALL, samples=9600),
}


class FurnishedCondition(NamedTuple):
    """A setting, the array in it, and from how many positions each room is recorded."""

    setting: Setting
    array: AnyArray = IDEAL.linear_array
    positions: int = 1


def make_ring(count: int, radius: float, z: float = 0.0) -> np.ndarray:
    angles = 2 * np.pi * np.arange(count) / count
    return np.column_stack([radius * np.cos(angles), radius * np.sin(angles), np.full(count, z)])


def replace_prior(setting: Setting, **prior: Any) -> Setting:
    return setting._replace(prior=replace(setting.prior, **prior))


ANY_AZIMUTH = replace_prior(STUDY, microphone_in_front=False)
TWO_LEVELS = np.vstack([make_ring(6, 0.18, -0.1), -make_ring(6, 0.1, -0.1)[:, [1, 0, 2]]])
FURNISHED_CONDITIONS = {
    "home-bench": FurnishedCondition(HOME_BENCH),
    "home-wall": FurnishedCondition(HOME_WALL),
    "home-fused": FurnishedCondition(HOME, positions=3),
    "study": FurnishedCondition(STUDY, rgi.LinearArray.uniform(16, 0.04), 3),
    "ring": FurnishedCondition(ANY_AZIMUTH, rgi.SpatialArray(make_ring(8, 0.1)), 3),
    "3-d": FurnishedCondition(ANY_AZIMUTH, rgi.SpatialArray(TWO_LEVELS)),
    "l-shape": FurnishedCondition(
        replace_prior(HOME, shapes=("l",), side=(1.8, 3.8), front=(4.0, 7.0)), positions=3
    ),
    "attic": FurnishedCondition(
        replace_prior(HOME, shapes=("attic",), height=(2.7, 3.5)), positions=3
    ),
}


def generate_examples(config: DataConfig) -> Iterator[Example]:
    for index, record in enumerate(generation.generate_examples(config, "test")):
        room, array = rgi.Room(*(record[name] for name in rgi.Room._fields)), config.linear_array
        measurement = rgi.Measurement(record["rirs"].astype(np.float32), config.fs, array)
        yield Example(f"room {index}", measurement, true_result(room, array))


def simulate_furnished_examples(
    condition: FurnishedCondition, rooms: int, seed: int
) -> Iterator[Example]:
    (prior, effects), array, positions = condition
    return simulated_examples(
        rooms, seed=seed, array=array, prior=prior, effects=effects, positions=positions
    )


def format_score_rows(
    condition: str, evaluations: Mapping[str, Evaluation]
) -> Iterable[dict[str, object]]:
    def format_percent(fraction: float) -> str:
        return "-" if np.isnan(fraction) else f"{100 * fraction:.1f}%"

    for name, evaluation in evaluations.items():
        scores = evaluation.scores
        yield {
            "Condition": condition,
            "Method": name,
            "Mean E_d, cm": f"{scores.mean_cm:.2f}",
            "Median E_d, cm": f"{scores.median_cm:.2f}",
            "Mean E_theta, degrees": f"{scores.mean_deg:.2f}",
            "Right": format_percent(scores.walls_right),
            "Reliable": format_percent(scores.walls_reliable),
            "Reliable but wrong": format_percent(scores.reliable_but_wrong),
            "Within 2 std": format_percent(scores.reliable_within_2_std),
            "Plan overlap": f"{scores.plan_overlap:.2f}",
            "Refused": len(evaluation.refusals),
        }
