"""The paths at which servers have a model over HTTP: how each is made, and how it is recognised."""

from __future__ import annotations

from functools import lru_cache, partial
from urllib.parse import quote

# V1 puts a colon between the model and its action.
MODEL = r"models/(?P<model>[^/:]+)(/versions/(?P<version>[^/:]+))?"
V1_PREDICT, V1_EXPLAIN = rf"v1/{MODEL}:predict", rf"v1/{MODEL}:explain"
V2_INFER, V2_GENERATE, V2_STREAM = (rf"v2/{MODEL}/{action}" for action in ("infer", "generate", "generate_stream"))
TORCHSERVE_PREDICT, TORCHSERVE_EXPLAIN = (
    rf"{route}/(?P<model>[^/]+)(/(?P<version>[^/]+))?" for route in ("predictions", "explanations")
)


def is_segment(name: str) -> bool:
    """Whether a name would stay one segment of a path.

    Escaping would not do: Triton decodes a path before it splits it, and proxies resolve dots.
    """
    return "/" not in name and "\0" not in name and name not in (".", "..")


def v1_path(model: str, version: str = "") -> str:
    return f"v1/models/{quote(model)}" + (f"/versions/{quote(version)}" if version else "")


def model_path(model: str, version: str, action: str) -> str:
    return f"v2/models/{quote(model)}" + (f"/versions/{version}" if version else "") + f"/{action}"


inference_path = lru_cache(1024)(partial(model_path, action="infer"))


def versioned_path(route: str, model: str, version: str) -> str:
    """TorchServe's."""
    return f"{route}/{quote(model)}" + (f"/{quote(version)}" if version else "")
