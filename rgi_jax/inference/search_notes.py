"""Diagnostic notes for a result of the search, most useful first."""

import numpy as np

from rgi_jax.result import Result
from rgi_jax.results.types import RELIABLE_METRES
from rgi_jax.solver.modes import Mode

MIN_REPORTED_TILT = np.radians(0.5)  # a smaller tilt is within the fit's error


def describe_violations(violated_names: list[str], unconstrained: Result) -> str:
    """Describe the violated constraints, with the values of the `unconstrained` result."""
    options = (
        " and ".join(f"--{name.replace('_', '-')}" for name in violated_names)
        or "the combined constraints"
    )
    estimates = {name: wall.distance for name, wall in unconstrained.walls.items()} | {
        "height": unconstrained.height,
        "microphone_height": unconstrained.microphone[2] + unconstrained.walls["floor"].distance,
    }
    values = [
        f"the {n.replace('_', ' ')} at {estimates[n]:.2f} m"
        for n in violated_names
        if n in estimates
    ]
    instead = f": they put {' and '.join(values)}" if values else ""
    return f"The echoes contradict {options}{instead}. The result keeps what you gave; check it."


def describe_ambiguities(result: Result) -> list[str]:
    """Describe each unreliable wall, and the constraint or measurement that would resolve it."""
    notes, unreliable_names = [], [name for name, wall in result.walls.items() if not wall.reliable]
    for pair in (("floor", "ceiling"), ("back", "front"), ("left", "right")):
        if ambiguous_names := [name for name in pair if result.walls[name].rivals]:
            wall = result.walls[ambiguous_names[0]]
            distances = " or ".join(
                f"{distance:.2f}" for distance in sorted([wall.distance, *wall.rivals])
            )
            notes.append(
                f"The echoes fit {ambiguous_names[0]} {distances} m equally well. "
                f"Even a rough distance resolves this: --{ambiguous_names[0]} MIN MAX."
            )
            unreliable_names = [name for name in unreliable_names if name not in pair]
    if unreliable_names and len(result.microphones) == 1:
        notes.append("To confirm an unreliable wall, add a microphone position and use --fuse.")
    elif unreliable_names:
        detected_names = [
            n for n in unreliable_names if (result.walls[n].distance_std or 0) < RELIABLE_METRES
        ]
        if detected_names:
            notes.append(
                "Detected, but possibly furniture or a higher-order reflection: "
                f"{', '.join(detected_names)}. A measured distance resolves this."
            )
        if undetected_names := [name for name in unreliable_names if name not in detected_names]:
            notes.append(
                f"Too few echoes were detected from: {', '.join(undetected_names)}. A position "
                "nearer to such a wall, or its measured distance, helps most."
            )
    return notes


def describe_array_tilt(mode: Mode, result: Result) -> list[str]:
    notes, tilt = [], mode.scene.attitude[:, 0]
    if np.hypot(*tilt) > MIN_REPORTED_TILT and result.walls["floor"].reliable:
        axis = int(np.abs(tilt).argmax())
        notes.append(
            f"The array {'rises' if tilt[axis] > 0 else 'falls'} by "
            f"{np.degrees(abs(tilt[axis])):.1f} degrees toward +{'xy'[axis]}. "
            "The room is given level."
        )
    return notes
