"""Sali-Cache: prune a video's tokens before attention. The names in `__all__` are public; all else is internal.

Each name is imported when it is first used, so planning needs no torch and selecting needs no PyAV.
"""

import importlib
from typing import TYPE_CHECKING, Any

from salicache.errors import BudgetError, InputError, UnsupportedModelError, VideoError, install_hint

if TYPE_CHECKING:
    from salicache.cache import kv_bytes
    from salicache.chat import prepare_inputs
    from salicache.families import model_geometry
    from salicache.geometry import Geometry
    from salicache.hook import Report, Session, pruning
    from salicache.options import PRESETS, Options, parse_size, resolve_options
    from salicache.planning import Plan, plan_video
    from salicache.sampling import fit_video
    from salicache.selection import select_tokens
    from salicache.selection.ranking import Selection
    from salicache.stream import Stream
    from salicache.video import Limits, Video, iter_frames, read_video

__all__ = [
    "PRESETS",
    "BudgetError",
    "Geometry",
    "InputError",
    "Limits",
    "Options",
    "Plan",
    "Report",
    "Selection",
    "Session",
    "Stream",
    "UnsupportedModelError",
    "Video",
    "VideoError",
    "fit_video",
    "iter_frames",
    "kv_bytes",
    "model_geometry",
    "parse_size",
    "plan_video",
    "prepare_inputs",
    "pruning",
    "read_video",
    "resolve_options",
    "select_tokens",
]

# Where a name is looked for, in order: each module needs the libraries of those before it.
_WITHOUT_TORCH = ("options", "geometry", "families", "video", "planning", "sampling")
_MODULES = (*_WITHOUT_TORCH, "selection", "cache", "chat", "hook", "stream")


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        try:
            found = vars(importlib.import_module(f"{__name__}.{module}"))
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(install_hint(error) or str(error), name=error.name) from None
        if name in found:
            return found[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
