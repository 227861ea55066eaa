"""Settings as JSON: `settings.json`, `--settings-file` and the notes of an exported policy."""

import dataclasses
import json
import typing
from pathlib import Path
from typing import Any

from jaxreplay.train.errors import UsageError, format_suggestion
from jaxreplay.train.presets import get_default_settings
from jaxreplay.train.settings import Settings, parse_integer

VERSION = 3  # Format 3 adds `compute_dtype`, and several settings in `sweep`.
# Settings that format 1 lacks, with the behaviour that it had. Today's presets may differ.
_FORMAT_1_DEFAULTS: dict[str, Any] = {
    "action_mask": False,
    "layer_norm": False,
    "pooled": 0,
    "munchausen": 0.0,
    "hold_exploration": 1,
    "eval_epsilon": 0.0,
}


def to_json(settings: Settings) -> str:
    """Returns all settings, with the run directory's format version."""
    return json.dumps({"version": VERSION} | dataclasses.asdict(settings), indent=2) + "\n"


def from_json(text: str | bytes, source: Path, env: str | None = None) -> Settings:
    """Parses settings. Missing keys get the defaults of `env`, or of the file's environment."""
    try:
        fields = json.loads(text)  # It detects UTF-16 and byte order marks in bytes.
    except ValueError as error:
        raise UsageError(f"{source} does not hold settings as JSON: {error}.") from error
    if not isinstance(fields, dict) or not (env or isinstance(fields.get("env"), str)):
        raise UsageError(f'{source} must hold a JSON object, such as {{"env": "CartPole-v1"}}.')
    if (version := fields.pop("version", VERSION)) not in range(1, VERSION + 1):
        raise UsageError(
            f"{source} has format {version}, and this jaxreplay reads up to {VERSION}. Upgrade it."
        )
    fields = _FORMAT_1_DEFAULTS | fields if version == 1 else fields
    field_types = typing.get_type_hints(Settings)
    for name, value in fields.items():
        if name not in field_types:
            raise UsageError(
                f"{source} has an unknown setting {name!r}.{format_suggestion(name, field_types)}"
            )
        try:
            fields[name] = _convert_value(value, field_types[name])
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"{source} gives {name} the value {value!r}: see jaxreplay train --help."
            ) from error
    return dataclasses.replace(get_default_settings(env or fields["env"]), **fields)


def _convert_value(value: Any, field_type: Any) -> Any:
    type_args = typing.get_args(field_type)
    if type(None) in type_args:
        return None if value is None else _convert_value(value, type_args[0])
    if typing.get_origin(field_type) is tuple and isinstance(value, list):
        return tuple(_convert_value(item, type_args[0]) for item in value)
    if field_type in (int, float) and type(value) in (int, float):
        return parse_integer(value) if field_type is int else float(value)
    if type(value) is field_type or (
        typing.get_origin(field_type) is typing.Literal and value in type_args
    ):
        return value
    raise TypeError(value)
