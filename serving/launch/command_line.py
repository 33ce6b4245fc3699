"""A vLLM command line, and what it says of how clients reach the server, which the gateway takes over."""

import argparse
import json
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from sweetspot import InputError

_TLS = ("keyfile", "certfile", "ca_certs", "cert_reqs", "ciphers")
_REFUSED = {
    "uds": "the gateway listens on a host and a port",
    "grpc": "the gateway speaks HTTP",
    "headless": "such a node has no HTTP server; set SWEETSPOT_PACE_MS=0 for it, and wrap the node that has one",
    "data_parallel_multi_port_external_lb": "the gateway has one port; leave it out, and each rank is a replica",
}


@dataclass(frozen=True, slots=True)
class CommandLine:
    """Either a whole command, or the `model` and the arguments of `--launch`."""

    words: tuple[str, ...]
    model: str | None
    flags: argparse.Namespace
    """Those of vLLM's flags that concern the gateway, from the words and from the config file that they name."""

    @classmethod
    def wrapped(cls, words: Sequence[str]) -> "CommandLine":
        start = next((n for n, word in enumerate(words) if word == "serve" or word.startswith("vllm.entrypoints.")), 0)
        if not start:
            raise InputError(f"Expected `-- vllm serve MODEL` and its flags, but got {shlex.join(words)!r:.80}.")
        defaults = argparse.Namespace(host="0.0.0.0", port=8000)  # vLLM's
        return cls(tuple(words), None, _flags(words[start + 1 :], defaults))

    @classmethod
    def launched(cls, model: str, engine_args: str) -> "CommandLine":
        try:
            words = shlex.split(engine_args)
        except ValueError as error:
            raise InputError(f"--engine-args cannot be read: {error}.") from None
        return cls(tuple(words), model, _flags(words, argparse.Namespace()))

    @property
    def api_keys(self) -> list[str]:
        return [key for key in self.flags.api_key or [os.environ.get("VLLM_API_KEY")] if key]

    def gateway_settings(self) -> dict[str, Any]:
        flags = self.flags
        tls = {name: value for name in _TLS if (value := getattr(flags, f"ssl_{name}"))}
        settings = {"host": flags.host, "port": flags.port, "cors_origins": flags.allowed_origins}
        settings["tls"] = tls if flags.ssl_certfile or flags.ssl_keyfile else None
        return {name: value for name, value in settings.items() if value is not None} | {"engine_routes": True}

    def private_flags(self, port: int) -> list[str]:
        """What follows the words, and so overrides them, to have the engine serve only the gateway."""
        added = ["--host", "127.0.0.1", "--port", str(port), "--disable-uvicorn-access-log"]
        added += [f"--ssl-{name.replace('_', '-')}=" for name in _TLS[:3] if getattr(self.flags, f"ssl_{name}")]
        return added + ["--enable-prompt-tokens-details"] * (self.flags.enable_prompt_tokens_details is None)


def _flags(words: Sequence[str], defaults: argparse.Namespace) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    for name in ("host", "uds", "ssl-keyfile", "ssl-certfile", "ssl-ca-certs", "ssl-ciphers"):
        parser.add_argument(f"--{name}")
    for name in ("port", "ssl-cert-reqs"):
        parser.add_argument(f"--{name}", type=int)
    for name in ("grpc", "headless", "data-parallel-multi-port-external-lb", "enable-prompt-tokens-details"):
        parser.add_argument(f"--{name}", action=argparse.BooleanOptionalAction)
    parser.add_argument("--api-key", nargs="+")
    parser.add_argument("--allowed-origins", type=json.loads)
    if "--config" in words[:-1]:
        words = [*_words_in(Path(words[words.index("--config") + 1])), "--config", *words]
    try:
        flags, _ = parser.parse_known_args(list(map(_dashed, words)), defaults)
    except argparse.ArgumentError as error:
        raise InputError(f"vLLM's command line cannot be read: {error}.") from None
    if refused := next((name for name in _REFUSED if getattr(flags, name)), None):
        raise InputError(f"vLLM cannot be wrapped with --{refused.replace('_', '-')}: {_REFUSED[refused]}.")
    return flags


def _dashed(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _words_in(path: Path) -> list[str]:
    """vLLM's config file, as the flags that vLLM makes of it."""
    try:
        fields = dict(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not a YAML mapping"  # which may hold a key
        raise InputError(f"vLLM's config {path} cannot be read: {reason}.") from None
    words = []
    for name, value in fields.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value != []:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words
