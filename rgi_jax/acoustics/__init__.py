"""Room acoustics from an estimated room and its impulse responses. See docs/acoustics.md."""

from rgi_jax.acoustics.analysis import analyze_room
from rgi_jax.acoustics.auralization import predict_responses
from rgi_jax.results.acoustics import Acoustics

__all__ = ["Acoustics", "analyze_room", "predict_responses"]
