"""The two architectures and their losses in PyTorch, loaded with Flax's weights."""

from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rgi_jax.network import NetworkConfig, crnn
from rgi_jax.network.legacy import mixture, peak_crnn, peak_geometry


def to_tensor(values: Any) -> Tensor:
    return torch.tensor(np.array(values, np.float32))


@cache
def get_constant(module: ModuleType, name: str) -> Tensor:
    """Return the array `name` of `module` as a tensor, copied to the device once."""
    values = getattr(module, name)
    return torch.tensor(np.angle(values).astype(np.float32) if np.iscomplexobj(values) else values)


def build_linear(flax: dict) -> nn.Linear:
    layer = nn.Linear(*flax["kernel"].shape, bias="bias" in flax)
    layer.weight.data = to_tensor(flax["kernel"].T).contiguous()
    if "bias" in flax:
        layer.bias.data = to_tensor(flax["bias"])
    return layer


def build_gru(flax: dict) -> nn.GRU:
    inputs, gates = flax["forward_0"]["input"]["kernel"].shape
    module = nn.GRU(inputs, gates // 3, len(flax) // 2, batch_first=True, bidirectional=True)
    weights = {}
    for name, layer_params in flax.items():
        suffix = f"l{name[-1]}{'_reverse' * name.startswith('backward')}"
        bias = np.pad(layer_params["recurrence"]["candidate_bias"], (2 * gates // 3, 0))
        weights |= {
            f"weight_ih_{suffix}": to_tensor(layer_params["input"]["kernel"].T),
            f"bias_ih_{suffix}": to_tensor(layer_params["input"]["bias"]),
            f"weight_hh_{suffix}": to_tensor(layer_params["recurrence"]["kernel"].T),
            f"bias_hh_{suffix}": to_tensor(bias),
        }
    module.load_state_dict(weights)
    return module


class Crnn(nn.Module):
    """`rgi_jax.network.crnn.Crnn`, channels-last; `forward` gives the loss."""

    def __init__(self, config: NetworkConfig, params: dict) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        for index, channels in enumerate(config.channels):
            kernel = params[f"Conv_{index}"]["kernel"]
            conv = nn.Conv2d(kernel.shape[2], channels, 3, padding=1, bias=False)
            conv.weight.data = to_tensor(kernel).permute(3, 2, 0, 1).contiguous()
            pool = nn.MaxPool2d(config.pools[index])
            self.blocks.extend([conv, nn.BatchNorm2d(channels), nn.ReLU(inplace=True), pool])
        self.blocks.to(memory_format=torch.channels_last)
        self.gru = build_gru(params["BidirectionalGru_0"])
        self.head = nn.Sequential(
            build_linear(params["Dense_0"]), nn.ReLU(), build_linear(params["Dense_1"])
        )

    def forward(self, maps: Tensor, coordinates: Tensor) -> Tensor:
        hidden = self.blocks(maps[:, None].contiguous(memory_format=torch.channels_last))
        hidden = self.gru(hidden.permute(0, 2, 3, 1).flatten(2))[0].mean(1)
        error = (
            self.head(hidden) * get_constant(crnn, "COORDINATE_STDS")
            + get_constant(crnn, "COORDINATE_MEANS")
            - coordinates
        )
        points = error[:, :10].reshape(-1, 5, 2).norm(dim=-1)
        return (points.sum(1) + error[:, 10:].abs().sum(1)).mean() / 7


class PeakCrnn(nn.Module):
    """`rgi_jax.network.PeakCrnn` with two blocks; `forward` returns the loss.

    It has two advantages: all geometry that is independent of the weights is precomputed, and it
    assumes that the microphone is at the array's height.
    """

    def __init__(self, config: NetworkConfig, params: dict) -> None:
        super().__init__()
        dense = [build_linear(params[f"Dense_{index}"]) for index in range(8)]
        self.patch, self.block = (
            nn.Sequential(dense[index], nn.BatchNorm1d(channels), nn.ReLU(inplace=True))
            for index, channels in enumerate(config.channels)
        )
        self.local, self.consistency = dense[2], nn.Sequential(dense[5], nn.ReLU())
        self.first, self.second = (
            build_gru(params[f"BidirectionalGru_{index}"]) for index in (0, 1)
        )
        self.initial, self.final = (
            nn.Sequential(dense[i], nn.ReLU(), dense[i + 1]) for i in (3, 6)
        )

    def forward(self, geometry: dict[str, Tensor], distances: Tensor, tilts: Tensor) -> Tensor:
        local = self.patch(geometry["patches"].flatten(2).flatten(0, 1))
        local = self.block(torch.cat([local, geometry["features"].flatten(0, 1)], -1))
        local = self.local(local).unflatten(0, geometry["features"].shape[:2])
        context = self.first(local)[0]
        components = (
            geometry["strengths"] > 0,
            geometry["candidate_distances"],
            geometry["candidate_tilts"],
        )
        initial = build_mixture(self.initial(torch.cat([context, local], -1)), *components)
        with torch.no_grad():
            heights, extra_components = add_second_order_components(initial, geometry)
            consistency = torch.cat(
                [3 * compute_second_order_features(initial, geometry), heights], -1
            )
            components = [
                torch.stack(tensors, 2).flatten(1, 2)
                for tensors in zip(components, *extra_components, strict=True)
            ]
        consistency = self.consistency(consistency)
        context = self.second(torch.cat([context, consistency], -1))[0]
        raw = self.final(torch.cat([context, local, consistency], -1))
        final = build_mixture(raw.unflatten(-1, (3, -1)).flatten(1, 2), *components)
        first, last = (
            compute_mixture_loss(tensors, distances, tilts) for tensors in (initial, final)
        )
        return last + peak_crnn.INITIAL_LOSS_WEIGHT * first


def build_mixture(raw: Tensor, is_valid: Tensor, distances: Tensor, tilts: Tensor) -> list[Tensor]:
    logits, distance_offsets, tilt_values, *widths = raw.chunk(peak_crnn.OUTPUTS_PER_COMPONENT, -1)
    limits = (peak_crnn.DISTANCE_SCALES, peak_crnn.TILT_SCALES)
    return [
        torch.where(is_valid[..., None], peak_crnn.LOGIT_GAIN * logits, peak_crnn.UNUSED_LOGIT),
        distances + peak_crnn.DISTANCE_UNIT * (distance_offsets + distance_offsets**3),
        tilts + peak_crnn.TILT_UNIT * (tilt_values + tilt_values**3),
        *(
            min_scale + initial_scale * width.clamp(max=peak_crnn.MAX_LOG_SCALE).exp()
            for (min_scale, initial_scale), width in zip(limits, widths, strict=True)
        ),
    ]


def add_second_order_components(
    initial: list[Tensor], geometry: dict[str, Tensor]
) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
    """Return the features of the initial floor and ceiling, and the additional components."""
    best, vertical_distances = (
        initial[0][..., -2:].argmax(1),
        geometry["candidate_distances"][..., -1],
    )
    apparent_distances, height_offset = (
        vertical_distances.gather(1, best)[:, None],
        torch.zeros_like(vertical_distances),
    )

    def compute_vertical_distances(height_offset: Tensor) -> Tensor:
        return (apparent_distances**2 + height_offset[..., None] ** 2 / 4).sqrt() + torch.stack(
            [-height_offset, height_offset], -1
        ) / 2

    for _ in range(3):
        half_paths = (apparent_distances**2 + height_offset[..., None] ** 2 / 4).sqrt()
        height, height_derivative = (
            half_paths.sum(-1),
            (height_offset[..., None] / (4 * half_paths)).sum(-1),
        )
        derivative = torch.maximum(
            height + (2 * height + height_offset) * height_derivative, height / 4
        )
        height_offset = (
            height_offset + (vertical_distances**2 - height * (height + height_offset)) / derivative
        ).clamp(-peak_geometry.MAX_HEIGHT_OFFSET, peak_geometry.MAX_HEIGHT_OFFSET)
    plausibility = 1 - (height_offset / peak_geometry.MAX_HEIGHT_OFFSET) ** 2
    rooms = [compute_vertical_distances(sign * height_offset.abs()) for sign in (1, -1)]
    outputs = [
        torch.stack(
            [
                plausibility,
                2 * height_offset * plausibility,
                2 * height_offset.abs() * plausibility,
            ],
            -1,
        )
    ]
    outputs, components = outputs + [room - 1.3 for room in rooms], []
    for vertical_range, room in zip(geometry["distances"].gather(1, best).T, rooms, strict=True):
        partners, is_valid, sides, tilts = unfold_peaks(vertical_range[:, None], geometry)
        outputs.append(partners)
        components.append(
            (is_valid, torch.cat([sides, room], -1), nn.functional.pad(tilts, (0, 2)))
        )
    return torch.cat(outputs, -1), components


def unfold_peaks(vertical_range: Tensor, geometry: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """Return the pairing features, and the unfolded peaks' validity, side distances and tilts."""
    ranges, x, is_detected = geometry["distances"], geometry["x"], geometry["strengths"] > 0
    direct, epsilon = ranges[:, :1], peak_geometry.EPSILON
    squares = ranges**2 - vertical_range**2 + direct**2
    is_feasible = squares > torch.maximum(direct + peak_geometry.MATCH_METRES, x.abs()) ** 2
    unfolded_ranges = torch.where(is_feasible, squares, direct**2 + epsilon**2).sqrt()
    cosines = torch.where(is_feasible, x / unfolded_ranges, geometry["cosines"][:, :1])
    is_valid = is_feasible & is_detected

    y = unfolded_ranges * (1 - cosines**2).clamp(min=epsilon).sqrt()
    delta_x = (x[:, :1] - unfolded_ranges * cosines)[..., None]
    delta_y = y[:, :1, None] - y[..., None] * get_constant(mixture, "SIDE_ROLE_SIGNS")
    separations = (delta_x**2 + delta_y**2 + epsilon).sqrt()
    sides = (unfolded_ranges**2 - direct**2).clamp(min=epsilon)[..., None] / (2 * separations)
    square = get_constant(peak_geometry, "SQUARE_NORMALS")[get_constant(mixture, "ROLE_WALLS")[:6]]
    cos, sin = square.cos(), square.sin()
    inverse_separations = (delta_x**2 + delta_y**2 > epsilon**2) / separations
    tilts = torch.atan2(
        inverse_separations * (delta_y * cos - delta_x * sin),
        inverse_separations * (delta_x * cos + delta_y * sin) + epsilon**2,
    ).clamp(-peak_geometry.MAX_TILT, peak_geometry.MAX_TILT)

    range_residuals = (unfolded_ranges[..., None] - ranges[:, None]) / peak_geometry.MATCH_METRES
    cosine_residuals = (
        cosines[..., None] - geometry["cosines"][:, None]
    ) / peak_geometry.MATCH_COSINE
    pairs = (is_valid[..., None] & is_detected[:, None]) / (
        1 + range_residuals**2 + cosine_residuals**2
    )
    partners = [
        torch.stack([3 * pairs.amax(1), 3 * pairs.amax(2), is_valid], -1),
        (sides / 2).clamp(max=6) - 1.2,
        1 / (1 + (tilts / peak_geometry.SQUARE_TILT) ** 2),
    ]
    return torch.cat(partners, -1), is_valid, sides, tilts


def compute_second_order_features(initial: list[Tensor], geometry: dict[str, Tensor]) -> Tensor:
    roles = get_constant(mixture, "WALL_ROLES")[:4, None]
    best = torch.where(roles, initial[0][:, None], -np.inf).flatten(2).argmax(-1)
    distances, tilts = (
        tensors.flatten(1).gather(1, best)[:, None, None] for tensors in initial[1:3]
    )
    angles = tilts + get_constant(peak_geometry, "SQUARE_NORMALS")
    initial_walls = angles.cos(), angles.sin(), distances
    peak_walls = tuple(
        geometry[name][..., None] for name in ("normal_x", "normal_y", "peak_wall_distances")
    )
    microphone = tuple(geometry[name][:, :1, None, None] for name in "xy")
    reflect_point, is_detected = peak_geometry.reflect_point, geometry["strengths"][..., None] > 0
    images = reflect_point(microphone, initial_walls)

    def match_images(*groups: tuple[Tensor, Tensor]) -> Tensor:
        x, y = (torch.cat(tensors, -1).flatten(1)[:, None] for tensors in zip(*groups, strict=True))
        ranges = (x * x + y * y + peak_geometry.EPSILON).sqrt()
        range_residuals = (
            (ranges - geometry["distances"][..., None]).div_(peak_geometry.MATCH_METRES).square_()
        )
        cosine_residuals = (
            (x / ranges - geometry["cosines"][..., None]).div_(peak_geometry.MATCH_COSINE).square_()
        )
        return range_residuals.add_(cosine_residuals).add_(1).reciprocal_().mul_(is_detected)

    peak_wall_matches = match_images(
        reflect_point(reflect_point(microphone, peak_walls), initial_walls),
        reflect_point(images, peak_walls),
    )
    initial_matches = match_images(reflect_point((images[0].mT, images[1].mT), initial_walls))
    return torch.cat(
        [peak_wall_matches.amax(1).reshape(*is_detected.shape[:2], -1), initial_matches], -1
    )


def compute_mixture_loss(outputs: list[Tensor], distances: Tensor, tilts: Tensor) -> Tensor:
    logits, centres, tilt_values, widths, tilt_scales = outputs
    side, walls = get_constant(mixture, "IS_SIDE"), get_constant(mixture, "WALL_ROLES")
    distance_errors = centres - distances[:, None, get_constant(mixture, "ROLE_WALLS")]
    tilt_errors = (tilt_values - tilts[:, None, get_constant(mixture, "ROLE_TILTS")]) * side
    densities = (
        -(2 + side / 2)
        * ((distance_errors / widths) ** 2 + (tilt_errors / tilt_scales) ** 2).log1p()
    )
    densities = densities - widths.log() - side * tilt_scales.log()
    with torch.no_grad():
        similarity = (
            1
            + (distance_errors / mixture.NEAR_METRES) ** 2
            + (tilt_errors / mixture.NEAR_RADIANS) ** 2
        ) ** -3

    def sum_by_wall(values: Tensor) -> Tensor:
        return values.sum(1) @ walls.T.float()

    def sum_logs_by_wall(logs: Tensor) -> Tensor:
        return torch.where(walls, logs.logsumexp(1)[:, None], -np.inf).logsumexp(-1)

    log_weights = logits - sum_logs_by_wall(logits)[:, None, get_constant(mixture, "ROLE_WALLS")]
    cross_entropy = -sum_by_wall(similarity * log_weights) / (
        sum_by_wall(similarity) + mixture.MIN_SIMILARITY
    )
    return (
        mixture.CLASSIFICATION_WEIGHT * cross_entropy - sum_logs_by_wall(log_weights + densities)
    ).mean()
