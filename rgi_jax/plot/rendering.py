"""Figures that need no display, and their encoding as files."""

import io
import warnings

from matplotlib import rc_context
from matplotlib.figure import Figure

DPI = 120


class StandaloneFigure(Figure):
    """A figure that pyplot does not keep alive, and that Jupyter still displays."""

    def _repr_png_(self) -> bytes:
        return encode_figure(self, ".png")


def encode_figure(figure: Figure, suffix: str, metadata: dict[str, str] | None = None) -> bytes:
    """Return `figure` as the content of a ".png", ".svg" or ".pdf" file, with text as text."""
    content = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a title may be in any script
        figure.savefig(content, format=suffix.removeprefix("."), dpi=DPI, metadata=metadata)
    return content.getvalue()
