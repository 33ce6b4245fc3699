"""Finding the files of a model that is given as a folder or as a Hugging Face hub id."""

import os
from pathlib import Path

from sweetspot.errors import InputError


def is_local(model: str) -> bool:
    """Whether a model is given as a path, even a wrong one, and not as a hub id."""
    return os.path.exists(model) or model.endswith(".json") or model.startswith((".", "/", "~"))  # noqa: PTH110


def model_file(model: str, name: str) -> Path | None:
    """The model's file of this name, or None if there is none. It is fetched by name, since a mirror may list none."""
    if is_local(model):
        return Path(model, name) if os.path.isfile(Path(model, name)) else None  # noqa: PTH113 (never raises)
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, name))
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        raise InputError(
            f"Cannot get {name} of {model!r} from the Hugging Face hub ({type(error).__name__}). "
            "Check the id, set HF_TOKEN for a gated model, or give a path."
        ) from None
