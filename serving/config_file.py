"""Reading the settings from a YAML or JSON file, and saying what is wrong with them."""

import difflib
import os
import re
from pathlib import Path
from typing import Any

import pydantic
import yaml

from serving.config import GatewayConfig, Settings
from sweetspot import InputError
from sweetspot.files import read_text

FORMAT_VERSION = 1
_PATHS = {"accounting": ("ledger",), "tls": ("certfile", "keyfile", "ca_certs")}
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_]\w*)(?::-(?P<default>[^}]*))?\})?")


def read_config(path: Path) -> dict[str, Any]:
    """The fields in a file, unchecked, with its relative paths made relative to its folder."""
    text = read_text(path, 2**22)
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON is YAML, but for tabs
    try:
        fields = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise InputError(f"{path} is not YAML or JSON text. See docs/configuration.md for an example.") from None
    if not isinstance(fields, dict):
        raise InputError(f"{path} must hold a mapping with a `models` list. See docs/configuration.md.")
    try:
        fields = dict(_expanded(fields, path))
    except RecursionError:
        raise InputError(f"{path} refers to itself. Remove the YAML alias that does.") from None
    if isinstance(version := fields.get("version"), int) and version > FORMAT_VERSION:
        raise InputError(f"{path} has version {version}, and this gateway reads up to {FORMAT_VERSION}. Upgrade it.")
    models = fields.get("models")
    for model in models if isinstance(models, list) else []:
        if isinstance(model, dict):
            for section, name in ((model, "profile"), (model, "tokenizer"), (model.get("video", {}), "model")):
                value = section.get(name) if isinstance(section, dict) else None
                if isinstance(value, str) and value and os.path.exists(path.parent / value):  # noqa: PTH110
                    section[name] = str((path.parent / value).absolute())
    for section, names in _PATHS.items():
        for name in names if isinstance(fields.get(section), dict) else ():
            if isinstance(value := fields[section].get(name), str) and value and "://" not in value:
                fields[section][name] = str(path.parent / Path(value).expanduser())
    return fields


def _expanded(value: Any, path: Path, seen: dict[int, Any] | None = None) -> Any:
    """A parsed value with ${NAME} and ${NAME:-default} replaced in every text, so that a variable stays text."""

    def variable(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if match["name"] is None:
            raise InputError(f"{path}: a variable is written ${{NAME}} or ${{NAME:-default}}, and a plain ${{ as $${{.")
        if not os.environ.get(match["name"]) and match["default"] is None:
            raise InputError(f"{path} uses ${{{match['name']}}}, which is not set or is empty. Export it.")
        return os.environ.get(match["name"]) or match["default"]

    seen = {} if seen is None else seen  # aliases can make a small file huge
    if isinstance(value, dict) and id(value) not in seen:
        seen[id(value)] = {name: _expanded(each, path, seen) for name, each in value.items()}
    elif isinstance(value, list) and id(value) not in seen:
        seen[id(value)] = [_expanded(each, path, seen) for each in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else seen.get(id(value), value)


def load_config(path: Path) -> GatewayConfig:
    """The checked settings in a file."""
    return validate(read_config(path), str(path))


def validate(fields: dict[str, Any], source: str) -> GatewayConfig:
    """The settings in these fields. Raises `InputError` for the first field that is wrong."""
    try:
        return GatewayConfig.model_validate(fields)
    except pydantic.ValidationError as errors:
        # A misspelt name also makes the right one go missing, and is the more useful to hear of.
        error = min(errors.errors(), key=lambda each: each["type"] != "extra_forbidden")
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"]).lstrip(".")
    reason = error["msg"].removeprefix("Value error, ").replace("Input", "it").replace("Tuple", "it")
    if error["type"] == "extra_forbidden":
        names = [name for kind in Settings.__subclasses__() for name in kind.model_fields]
        guess = difflib.get_close_matches(str(error["loc"][-1]), names, 1)
        hint = f"Did you mean {guess[0]}?" if guess and guess[0] != error["loc"][-1] else "See docs/configuration.md."
        raise InputError(f"{source}: {place} is not a setting. {hint}")
    if error["type"] == "missing":
        raise InputError(f"{source}: {place} is missing. See docs/configuration.md.")
    value = error["input"]
    is_secret = "@" in str(value) or {"secret", "shared_keys"} & set(error["loc"])  # an @ may follow a password
    shown = "" if is_secret or isinstance(value, dict | list) else f" is {value!r:.80}"
    reason = {"tuple_type": "it must be a list", "model_type": "it must be a mapping"}.get(error["type"], reason)
    raise InputError(f"{source}: {place}{shown}: {reason}." if place else f"{source}: {reason}.")


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key. PyYAML lets the later win, which would switch a limit off unseen."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)
