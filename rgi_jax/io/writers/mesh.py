"""Encode a room as a closed mesh."""

import numpy as np
from jaxtyping import Float

from rgi_jax.io.writers.provenance import format_generator_name
from rgi_jax.result import Result

STL_HEADER_BYTES = 80  # free text, which trimesh leaves blank


def encode_mesh(result: Result, suffix: str) -> bytes:
    """Return the content of a `suffix` file with the walls as outward-facing triangles."""
    import trimesh

    triangles = _build_triangles(result)
    if suffix in (".gltf", ".glb"):
        triangles = triangles[..., [0, 2, 1]] * [1, 1, -1]  # glTF prescribes that y is up
    generator = format_generator_name("export")
    mesh = trimesh.Trimesh(
        **trimesh.triangles.to_kwargs(triangles), metadata={"generator": generator}
    )
    if suffix == ".obj":
        return trimesh.exchange.obj.export_obj(mesh, header=generator).encode()
    if suffix == ".stl":
        body = trimesh.exchange.stl.export_stl(mesh)[STL_HEADER_BYTES:]
        return generator.encode().ljust(STL_HEADER_BYTES) + body
    if suffix == ".gltf":
        return trimesh.exchange.gltf.export_gltf(mesh.scene(), embed_buffers=True)["model.gltf"]
    return trimesh.exchange.gltf.export_glb(mesh.scene())


def _build_triangles(result: Result) -> Float[np.ndarray, "triangles 3 3"]:
    import shapely

    tiling = shapely.constrained_delaunay_triangles(shapely.Polygon(result.corners))
    plan = shapely.get_coordinates(shapely.orient_polygons(tiling)).reshape(-1, 4, 2)[:, :3]
    ceiling = np.dstack([plan, result.compute_ceiling_z(plan)])
    floor = np.dstack([plan[:, ::-1], np.full(plan.shape[:2], -result.walls["floor"].distance)])
    sides = np.array([result.faces[name] for name in result.outline])
    return np.concatenate([sides[:, [0, 1, 2]], sides[:, [0, 2, 3]], floor, ceiling])
