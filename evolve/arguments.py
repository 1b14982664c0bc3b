"""Check what a caller gave a command. Errors name the flag."""

import os
from collections.abc import Sequence
from typing import Any

from device_agents.records import InputError
from evolve.config import Config, load_config, parse_duration, parse_languages

PathLike = str | os.PathLike[str]


def paths_in(given: PathLike | Sequence[PathLike]) -> list[PathLike]:
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def override(config: Config, section: str, **values: Any) -> Config:
    given = {name: value for name, value in values.items() if value is not None}
    return config.model_copy(update={section: getattr(config, section).model_copy(update=given)})


def with_model(config: Config, model: str | None, api_base: str | None) -> Config:
    own_entry = tuple(each for each in config.llm.models if each.model == model) if model else None
    config = override(config, "llm", model=model or None, models=own_entry, api_base=api_base or None)
    if api_base and not config.llm.proposers:
        raise InputError("--api-base needs --model, the name under which that server knows its model")
    return config


def seconds_in(flag: str, value: str | float | None) -> float | None:
    try:
        return None if value is None else parse_duration(value)
    except InputError as error:
        raise InputError(f"--{flag}: {error}") from None


def languages_named(given: str | Sequence[str] | None) -> tuple[str, ...]:
    try:
        return parse_languages(given or ())
    except ValueError as error:
        raise InputError(f"--language: {error}") from None


def require_a_count(flag: str, value: int | None) -> None:
    if value is not None and (not isinstance(value, int) or value < 1):
        raise InputError(f"--{flag} must be a whole number, at least 1, not {value!r}")


def settings_from(config: PathLike | None, device: str | None) -> Config:
    return load_config(config).model_copy(update={"device": device} if device else {})
