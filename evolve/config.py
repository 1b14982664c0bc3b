"""`farm.yaml`: its keys and their defaults."""

import collections
import contextlib
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from archive.grid import Grid, axis_from
from archive.selection import DEFAULT_FOR_PARAMETERS, STRATEGIES
from device_agents.languages import LANGUAGES
from device_agents.records import InputError
from evolve.config_file import validated
from evolve.sources import read_source
from surrogate.audit import Policy

DEFAULT_FILE = "farm.yaml"

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|s|m|h|d)\s*"


def parse_duration(text: str | float) -> float:
    """Seconds in `90s`, `10m`, `1h30m`, `3d` or a bare number. Raises InputError unless positive and finite."""
    spelt = str(text).strip().lower()
    if re.fullmatch(f"(?:{_DURATION_PART})+", spelt):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in re.findall(_DURATION_PART, spelt))
    else:
        try:
            seconds = float(spelt)
        except ValueError:
            seconds = math.nan
    if not 0 < seconds < math.inf:
        raise InputError(f'expected a duration above zero, such as 90s, 10m, 1h30m or 3d; got "{text}"')
    return seconds


def _seconds(value: Any) -> float:
    try:
        return parse_duration(value if isinstance(value, str | int | float) else "")
    except InputError:
        raise ValueError("expected a duration above zero, such as 90s, 10m, 1h30m or 3d") from None


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _host_and_port(address: str) -> str:
    found = re.fullmatch(r"(?:[^\s:/]+|\[[^\s\]]+\]):(\d{1,5})", address)
    if not address.startswith("unix:") and not (found and 0 < int(found[1]) < 65536):
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:7411")
    return address


def parse_languages(given: Any) -> tuple[str, ...]:
    """Names, or a text of them with commas. Raises ValueError for an unknown one."""
    parts = given if isinstance(given, list | tuple) else [given]
    names = [name.lower().replace("c++", "cpp") for part in parts for name in str(part).replace(",", " ").split()]
    for name in names:
        if name not in LANGUAGES:
            raise ValueError(f'unknown language "{name}"; choose from {", ".join(LANGUAGES)}')
    return tuple(dict.fromkeys(names))


def _beside_the_file(path: Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", ""), os.path.expanduser(path))


def _listed(given: Any) -> Any:
    """A list, from a text with commas or from one entry alone."""
    if isinstance(given, str):
        return [part.strip() for part in given.split(",") if part.strip()]
    return [given] if isinstance(given, dict) else given


def _paths(given: Any) -> Any:
    return [given] if isinstance(given, str) else given


def _axis(spec: Any) -> Any:
    axis_from(spec)
    return spec


def _fit_together(axes: tuple[Any, ...]) -> tuple[Any, ...]:
    Grid(axes)
    return axes


def _strategy(given: Any) -> str:
    if (name := str(given).strip().lower()) not in STRATEGIES:
        raise ValueError(f"expected one of {', '.join(STRATEGIES)}")
    return name


def _switch_or_path(given: Any, info: ValidationInfo) -> bool | Path:
    if isinstance(given, bool):
        return given
    if not isinstance(given, str | Path) or not str(given).strip():
        raise ValueError("expected true, false or a path")
    return {"true": True, "false": False}.get(str(given).lower(), _beside_the_file(Path(given), info))


_Seconds = Annotated[float, BeforeValidator(_seconds)]
_Integer = Annotated[int, BeforeValidator(_not_boolean)]
_Count = Annotated[int, Field(gt=0), BeforeValidator(_not_boolean)]
_Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_boolean)]
_Amount = Annotated[_Number, Field(ge=0)]
_Share = Annotated[_Amount, Field(le=1)]
_Name = Annotated[str, Field(min_length=1)]
_Strategy = Annotated[str, BeforeValidator(_strategy)]
_Axis = Annotated[Any, AfterValidator(_axis)]
_Axes = Annotated[tuple[_Axis, ...], BeforeValidator(_listed), AfterValidator(_fit_together)]


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _empty_means_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}


class _ModelSettings(_Section):
    """Prices are in dollars for a million tokens."""

    api_base: _Name | None = None
    temperature: _Amount | None = None
    max_tokens: _Count | None = None
    input_price: _Amount | None = None
    output_price: _Amount | None = None

    @pydantic.model_validator(mode="after")
    def _prices_come_in_pairs(self) -> Self:
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("give both input_price and output_price, or neither")
        return self


class ModelConfig(_ModelSettings):
    """One of several models."""

    model: _Name


_Model = Annotated[ModelConfig, BeforeValidator(lambda v: {"model": v} if isinstance(v, str) else v)]


class LlmConfig(_ModelSettings):
    """The models that propose kernels and the one that forecasts them.

    `model` leads, and is set whenever there is any. `timeout` is in seconds, for one call. The caps are a campaign's.
    The prices are for the models that have none, in their entry or in litellm.
    """

    model: _Name | None = None
    models: Annotated[tuple[_Model, ...], BeforeValidator(_listed)] = ()
    timeout: _Seconds = 600.0
    concurrency: _Count = 4
    forecast: bool = True
    forecast_model: _Name | None = None
    max_cost_usd: Annotated[_Number, Field(gt=0)] | None = None
    max_total_tokens: _Count | None = None

    @pydantic.field_validator("models")
    @classmethod
    def _named_once(cls, models: tuple[ModelConfig, ...]) -> tuple[ModelConfig, ...]:
        for name, count in collections.Counter(each.model for each in models).items():
            if count > 1:
                raise ValueError(f'the model "{name}" is listed twice')
        return models

    @pydantic.model_validator(mode="after")
    def _the_first_leads(self) -> Self:
        if self.model is None and self.models:
            self.__dict__["model"] = self.models[0].model  # the section is frozen
        return self

    @property
    def proposers(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.model, *(each.model for each in self.models)))))

    def settings_of(self, name: str) -> ModelConfig:
        """A model's entry in `models`, with this section's settings where it has none. Prices do not pass down."""
        shared = self.model_dump(include={"api_base", "temperature", "max_tokens"})
        own = next((each.model_dump(exclude_none=True) for each in self.models if each.model == name), {})
        return ModelConfig.model_validate({"model": name} | shared | own)


class SearchConfig(_Section):
    """`budget` is a campaign's total of judged candidates, and `device_time` of seconds. `time` bounds one run.

    `target_speedup`, `roofline_share` and `stall` each end the search of one task on one kind of device.

    `selection` is for a model's parents. `tuning` counts the points tried on a promising template. `lessons` is True
    for the user's shared book, False for none at all, or a path that has been joined to the YAML file's folder.
    """

    budget: _Count | None = None
    time: _Seconds | None = None
    device_time: _Seconds | None = None
    target_speedup: Annotated[_Number, Field(gt=0)] | None = None
    roofline_share: Annotated[_Number, Field(gt=0, le=1)] | None = None
    stall: _Count | None = None
    seed: _Integer | None = None
    language: Annotated[tuple[str, ...], BeforeValidator(parse_languages)] = ()
    axes: _Axes | None = None
    selection: _Strategy = "gradient"
    parameter_selection: _Strategy = DEFAULT_FOR_PARAMETERS
    islands: Annotated[_Count, Field(le=64)] = 4
    bandit: bool = True
    focus: bool = True
    tuning: Annotated[_Integer, Field(ge=0)] = 6
    plans: bool = True
    guidance: bool = True
    bottlenecks: bool = True
    lessons: Annotated[bool | Path, BeforeValidator(_switch_or_path)] = True

    @property
    def grid(self) -> Grid | None:
        """None keeps the archive's grid, or the default for a new one."""
        return None if self.axes is None else Grid(self.axes)


class SurrogateConfig(_Section):
    """See `Policy`. `priors` are other campaigns' folders, which have been joined to the YAML file's."""

    width: Annotated[_Count, Field(le=64)] = Policy.width
    audit: _Share = Policy.audit
    confidence: _Share = Policy.confidence
    device_price: Annotated[_Number, Field(gt=0)] | None = None
    learned: bool = True
    priors: Annotated[tuple[Annotated[Path, AfterValidator(_beside_the_file)], ...], BeforeValidator(_paths)] = ()

    @property
    def policy(self) -> Policy:
        return Policy(self.width, self.audit, self.confidence, self.device_price)


class JudgeConfig(_Section):
    """Limits for one candidate. `timeout` is in seconds and includes the build."""

    timeout: _Seconds = 300.0
    allow_library_only: bool = False
    memory_limit_gb: Annotated[_Number, Field(gt=0)] | None = None
    threads: _Count | None = None


class AgentConfig(_Section):
    """A remote device agent. Relative paths have been joined to the YAML file's folder."""

    address: Annotated[str, AfterValidator(_host_and_port)]
    token_file: Annotated[Path, AfterValidator(_beside_the_file)]
    tls_ca: Annotated[Path, AfterValidator(_beside_the_file)] | None = None


class RayConfig(_Section):
    """`address` is a cluster's, or "local". With none, Ray is not used."""

    address: _Name | None = None


class Config(_Section):
    """All of `farm.yaml`. With no `device`, every card is used, or else the processor. `lease` is in seconds."""

    llm: LlmConfig = LlmConfig()
    search: SearchConfig = SearchConfig()
    surrogate: SurrogateConfig = SurrogateConfig()
    judge: JudgeConfig = JudgeConfig()
    device: _Name | None = None
    agents: tuple[AgentConfig, ...] = ()
    metrics: Annotated[str, AfterValidator(_host_and_port)] | None = None
    lease: Annotated[_Seconds, Field(ge=1)] = 30.0
    ray: Annotated[RayConfig, BeforeValidator(lambda v: {"address": v} if isinstance(v, str) else v)] = RayConfig()
    _file: Path | None = None

    @property
    def file(self) -> Path | None:
        """Where it was read from."""
        return self._file

    def stored(self) -> dict[str, Any]:
        """What the archive keeps of a run's settings. Addresses are left out, as they can hold credentials."""
        addresses: Any = {"api_base": True, "models": {"__all__": {"api_base"}}}
        return self.model_dump(mode="json", exclude={"llm": addresses, "agents": True, "ray": True, "metrics": True})

    def resumed(self, stored: Mapping[str, Any]) -> "Config":
        """With the search, surrogate, judge and device of an earlier run's `stored()`, wherever this one sets none.

        What is unknown or no longer valid is passed over. So are the axes, as the archive has its own grid.
        """
        sections = {name: _filled(getattr(self, name), stored.get(name)) for name in ("search", "surrogate", "judge")}
        device = _filled(self, {"device": stored.get("device")}).device
        return self.model_copy(update=sections | {"device": device})


_S = TypeVar("_S", bound=_Section)


def _filled(section: _S, stored: Any) -> _S:
    values = {}
    for key in type(section).model_fields.keys() - section.model_fields_set - {"axes"}:
        if isinstance(stored, Mapping) and key in stored:
            with contextlib.suppress(pydantic.ValidationError):
                values[key] = getattr(section.model_validate({key: stored[key]}), key)
    return section.model_copy(update=values)


def load_config(path: str | os.PathLike[str] | None) -> Config:
    """Read `path`; or with None, ./farm.yaml if it is there, else the defaults. Raises InputError, in one line."""
    if path is None and not os.path.lexists(DEFAULT_FILE):
        return Config()
    name = DEFAULT_FILE if path is None else os.fspath(path)
    text, file = read_source(name, "configuration"), Path(os.path.expanduser(name)).absolute()
    config = validated(Config, text, name, {"folder": file.parent})
    config._file = file if file.is_file() else None  # a pipe cannot be read twice
    return config
