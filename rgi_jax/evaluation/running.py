"""Running methods on examples, and collecting their estimates with the ground truth."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Bool, Float

from rgi_jax import metrics
from rgi_jax.errors import InputError
from rgi_jax.evaluation.examples import Example
from rgi_jax.geometry import AnyRoom, PolygonRoom, Room, SpatialArray
from rgi_jax.inference import Method
from rgi_jax.inference.batch import infer_measurement
from rgi_jax.result import Result

METHODS: tuple[Method, ...] = ("hybrid", "model", "crnn")
UNSUPPORTED_OPTIONS = {
    "model": ("checkpoint",),
    "crnn": ("bounds", "height", "microphone_height", "microphone_distance", "shape"),
}

# Called with one `Measurement` for each microphone position.
Solve: TypeAlias = Callable[..., Result | AnyRoom]


class Evaluation(NamedTuple):
    """One method's estimates and the ground truth, for the rooms that it did not reject.

    Attributes:
        names: The names of those rooms.
        found: The estimates: a batch of `Room` if all have six walls labelled as in `truth`, and
            otherwise of `PolygonRoom`.
        truth: The true rooms, of the same type.
        reliable: Whether each estimated wall is marked reliable.
        distance_std: Of each estimated wall, in metres; NaN if the method reports none.
        refusals: The error message of each rejected room, by name.
        found_names: The name of each estimated wall; empty for padding.
        true_names: The name of each true wall; empty for padding.
    """

    names: list[str]
    found: AnyRoom
    truth: AnyRoom
    reliable: Bool[np.ndarray, "rooms found"]
    distance_std: Float[np.ndarray, "rooms found"]
    refusals: dict[str, str]
    found_names: np.ndarray
    true_names: np.ndarray

    @property
    def wall_errors(self) -> metrics.WallErrors:
        return metrics.wall_errors(self.found, self.truth)

    @property
    def room_errors(self) -> metrics.RoomErrors:
        return metrics.room_errors(self.found, self.truth)

    @property
    def scores(self) -> metrics.Scores:
        return metrics.scores(self.found, self.truth, self.reliable, self.distance_std)


class _Estimate(NamedTuple):
    """The part of a `Result` that is scored. Retaining its echoes would take far more memory."""

    room: AnyRoom
    names: tuple[str, ...]
    reliable: list[bool]
    distance_std: list[float]


def evaluate(
    examples: Iterable[Example],
    methods: str | Solve | Sequence[str | Solve] | Mapping[str, str | Solve] | None = None,
    *,
    mapper: Callable[..., Iterable] = map,
    **options: Any,
) -> dict[str, Evaluation]:
    """Run each method on each example.

    Args:
        examples: Consumed one at a time, so there may be any number.
        methods: Method names of `infer`, or functions from a `Measurement` (one for each position)
            to a `Room`, a `PolygonRoom` or a `Result`. A mapping also labels them. A function
            rejects a room by raising `InputError`. By default, all methods that support the array.
        mapper: A replacement for `map`, to distribute the examples over processes.
        **options: Options of `infer`, such as `height`, or `checkpoint` as a path or a `Network`.
            Each is passed to the named methods that support it.

    Returns:
        Each method's evaluation, by its label.

    Raises:
        InputError: If `examples` is empty, no method supports an option, two methods share a name
            or a method rejects every room.
    """
    if methods is None:
        methods, examples = select_supported_methods(examples)
    solvers = _build_solvers(methods, options)
    rows = list(mapper(partial(_solve_example, solvers), examples))
    if not rows:
        raise InputError("examples is empty: there are no rooms to evaluate.")
    return {
        method: _collect_evaluation(
            method, [(name, truth, row[method]) for name, truth, row in rows]
        )
        for method in solvers
    }


def select_supported_methods(
    examples: Iterable[Example],
) -> tuple[tuple[Method, ...], Iterable[Example]]:
    """Return the methods that support the first example's array, and all the examples."""
    rest = iter(examples)
    first = list(islice(rest, 1))
    if any(isinstance(example.measurements[0].array, SpatialArray) for example in first):
        return tuple(method for method in METHODS if method != "crnn"), chain(first, rest)
    return METHODS, chain(first, rest)


def distribute_options(
    methods: Sequence[str], options: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return the options that each method supports; raise `InputError` for one that none does."""
    method_options = {
        method: {
            key: v for key, v in options.items() if key not in UNSUPPORTED_OPTIONS.get(method, ())
        }
        for method in methods
    }
    if unused := set(options).difference(*method_options.values()):
        raise InputError(
            f"{', '.join(sorted(unused))} is not an option of the methods {list(methods)}."
        )
    return method_options


def _build_solvers(methods: Any, options: dict[str, Any]) -> dict[str, Solve]:
    if not isinstance(methods, Mapping):
        listed = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
        methods = {m if isinstance(m, str) else getattr(m, "__name__", "own"): m for m in listed}
        if any(method not in methods.values() for method in listed):
            raise InputError(
                f"methods has duplicate names among {list(methods)}. "
                "Pass a mapping, such as {'a': f, 'b': g}."
            )
    method_options = distribute_options(
        [m for m in methods.values() if isinstance(m, str)], options
    )

    def bind_method(method: str) -> Solve:
        return partial(infer_measurement, method=method, **method_options[method])

    return {name: bind_method(m) if isinstance(m, str) else m for name, m in methods.items()}


def _solve_example(
    solvers: Mapping[str, Solve], example: Example
) -> tuple[str, _Estimate, dict[str, _Estimate | str]]:
    estimates: dict[str, _Estimate | str] = {}
    for method, solve in solvers.items():
        try:
            estimates[method] = _to_estimate(solve(*example.measurements))
        except InputError as error:
            estimates[method] = str(error)
    return example.name, _to_estimate(example.truth), estimates


def _to_estimate(output: object) -> _Estimate:
    if isinstance(output, AnyRoom):
        if output.batch_shape:
            raise InputError(
                f"the method returned a batch of shape {output.batch_shape}, not one room."
            )
        if not all(np.isfinite(field).all() for field in output):
            raise InputError("the method returned a room with non-finite values.")
        # A room has no reliability flags, and its absorption need not be valid.
        result = Result.from_room(output._replace(absorption=0 * output.absorption))
        unreliable = {name: replace(wall, reliable=False) for name, wall in result.walls.items()}
        output = replace(result, walls=unreliable)
    if not isinstance(output, Result):
        raise InputError(
            f"the method returned a {type(output).__name__}, not a Room, PolygonRoom or Result."
        )
    walls = [output.walls[name] for name in output.surfaces]
    stds = [np.nan if wall.distance_std is None else wall.distance_std for wall in walls]
    return _Estimate(output.room, output.surfaces, [wall.reliable for wall in walls], stds)


def _collect_evaluation(
    method: str, outcomes: list[tuple[str, _Estimate, _Estimate | str]]
) -> Evaluation:
    refusals = {name: item for name, _, item in outcomes if isinstance(item, str)}
    scored = [(name, truth, item) for name, truth, item in outcomes if isinstance(item, _Estimate)]
    if not scored:
        raise InputError(f"{method} rejected every room. The first error: {outcomes[0][2]}")
    names, truths, estimates = zip(*scored, strict=True)
    use_room_type = all(
        _has_same_wall_labels(prediction.room, truth.room) for _, truth, prediction in scored
    )
    return Evaluation(
        names=list(names),
        found=_stack_rooms([item.room for item in estimates], use_room_type),
        truth=_stack_rooms([item.room for item in truths], use_room_type),
        reliable=_pad_rows([item.reliable for item in estimates], False),
        distance_std=_pad_rows([item.distance_std for item in estimates], np.nan),
        refusals=refusals,
        found_names=_pad_rows([item.names for item in estimates], ""),
        true_names=_pad_rows([item.names for item in truths], ""),
    )


def _has_same_wall_labels(estimate: AnyRoom, truth: AnyRoom) -> bool:
    """Return whether both are `Room`s whose labels are not rotated by 90 degrees."""
    if not (isinstance(estimate, Room) and isinstance(truth, Room)):
        return False
    return bool(abs(np.mean(estimate.tilts - truth.tilts)) < np.radians(75))


def _stack_rooms(rooms: list[Any], use_room_type: bool) -> AnyRoom:
    if not use_room_type:
        side_count = max(len(room.corners) for room in rooms)
        rooms = [_pad_side_walls(room.polygon, side_count) for room in rooms]
    return jax.tree.map(lambda *fields: np.stack(fields), *rooms)


def _pad_side_walls(room: PolygonRoom, side_count: int) -> PolygonRoom:
    """Prepend zero-length side walls until `room` has `side_count` of them."""
    extra = side_count - len(room.corners)
    corners = np.pad(room.corners, ((extra, 0), (0, 0)), "edge")
    return room._replace(corners=corners, absorption=np.pad(room.absorption, (extra, 0)))


def _pad_rows(rows: list[Any], fill_value: object) -> np.ndarray:
    width = max(map(len, rows))
    return np.array([[fill_value] * (width - len(row)) + list(row) for row in rows])
