"""The training step, against the same network in PyTorch, on the CPU or a GPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import _torch_network as torch_network
from benchmarks.harness import (
    disable_compilation_cache,
    measure_peak_megabytes,
    print_table,
    time_interleaved,
)
from rgi_jax._runtime.cores import count_usable_cores
from rgi_jax.network import build_network, room_coordinates
from rgi_jax.network.legacy import peak_geometry
from rgi_jax.training import PRESETS, TrainConfig
from rgi_jax.training.fresh import FreshSource
from rgi_jax.training.memory import reuse_freed_memory
from rgi_jax.training.step import initialize_state, train_step

CASES = (("compact", 1), ("compact", 50), ("compact", 500), ("pooled", 50))
LOSS_RTOL = 1e-3  # a larger difference means that the networks are not equivalent


def build_torch_step(
    config: TrainConfig, params: Any, features: Any, rooms: Any
) -> Callable[[], float]:
    if config.network.architecture == "paper":
        network: torch.nn.Module = torch_network.Crnn(config.network, params)
        inputs = (features, room_coordinates(rooms))
    else:
        network, candidates = (
            torch_network.PeakCrnn(config.network, params),
            peak_geometry.compute_wall_candidates(features),
        )
        names = (
            "x",
            "y",
            "normal_x",
            "normal_y",
            "peak_wall_distances",
            "candidate_distances",
            "candidate_tilts",
        )
        geometry = (
            *peak_geometry.compute_plan_positions(features),
            *peak_geometry.compute_bisectors(features)[:3],
            *candidates,
        )
        features_by_name = dict(
            zip(names, geometry, strict=True),
            features=np.dstack(
                [
                    peak_geometry.compute_peak_features(features, candidates),
                    peak_geometry.compute_squareness(candidates),
                ]
            ),
        )
        inputs = (features_by_name | features._asdict(), rooms.distances, rooms.tilts)
    inputs = jax.tree.map(torch_network.to_tensor, inputs)
    optimizer = torch.optim.AdamW(network.parameters(), config.learning_rate, fused=True)

    def run_step() -> float:
        optimizer.zero_grad()
        loss = network(*inputs)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), config.clip_norm)
        optimizer.step()
        return loss.item()

    return run_step


def measure_case(preset: str, size: int) -> dict[str, object]:
    config = PRESETS[preset]
    ideal = replace(config.fresh, pool=size, lived_in=0, device=0, furnished=0, wide=0)
    config = replace(config, batch_size=size, mirror=False, fresh=ideal)
    model = build_network(config.network)
    source = FreshSource(config, model)
    batch = next(source.iterate_training(0))
    state = jax.jit(partial(initialize_state, config, model, batch[0]))()
    # The last layer starts at zero, which would hide any difference in the layers before it.
    rng = np.random.default_rng(0)
    state.variables["params"] = jax.tree.map(
        lambda p: p if p.ndim == 1 or p.any() else rng.normal(0, 0.05, p.shape).astype(p.dtype),
        state.variables["params"],
    )
    step = partial(train_step, config, model, source.extract_examples)
    jax_step = partial(jax.jit(step), state, batch, np.float32(config.learning_rate))
    torch_step = build_torch_step(config, state.variables["params"], *batch)
    torch_loss = torch_step()
    jax_time, torch_time = time_interleaved(jax_step, torch_step)
    np.testing.assert_allclose(jax_step()[1], torch_loss, rtol=LOSS_RTOL)
    return {
        "Preset": preset,
        "Batch": size,
        "Ours, ms a room": f"{1e3 * jax_time.best / size:.2f}",
        "PyTorch, ms a room": f"{1e3 * torch_time.best / size:.2f}",
        "Ratio": f"{torch_time.best / jax_time.best:.1f}x",
        "Compile, s": f"{jax_time.compile:.1f}",
        "Peak, MB": f"{measure_peak_megabytes(step, *jax_step.args):.0f}",
    }


def measure_cases() -> Iterator[dict[str, object]]:
    return (measure_case(preset, size) for preset, size in CASES)


def main() -> None:
    reuse_freed_memory()  # as train.py does; PyTorch gains from it too
    disable_compilation_cache()
    torch.set_num_threads(count_usable_cores())
    if jax.default_backend() == "gpu":
        torch.set_default_device("cuda")
        torch.set_float32_matmul_precision("high")  # TensorFloat-32, as JAX's default is
        torch.backends.cudnn.benchmark = True
    device = jax.devices()[0].device_kind
    print_table(f"Training step on {device}, against PyTorch {torch.__version__}", measure_cases())


if __name__ == "__main__":
    main()
