"""What must hold before the libraries of the `train` extra are imported."""

import importlib.util
import json
import os
from pathlib import Path

from device_agents.records import InputError

_PACKAGES = ("trl", "peft", "transformers", "datasets", "accelerate")


def require_extra(purpose: str) -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise InputError(f"{purpose} needs {', '.join(missing)}; install with: pip install 'kernelfarm[train]'")


def model_folder(path: str | os.PathLike[str]) -> Path:
    """Raises InputError unless it holds a whole model or an adapter, and the extra is there to load it."""
    folder = Path(path).expanduser()
    if not any((folder / name).is_file() for name in ("adapter_config.json", "config.json")):
        raise InputError(f"there is no model in {folder}; make one with: kernelfarm train DATA --out DIR --base MODEL")
    if (base := _base_of(folder)).is_absolute() and not base.is_dir():
        raise InputError(
            f"the adapter in {folder} needs its base model in {base}, which is missing;"
            " if it has moved, set base_model_name_or_path in adapter_config.json"
        )
    require_extra("a local forecaster")
    return folder


def _base_of(folder: Path) -> Path:
    try:
        return Path(json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"])
    except (OSError, ValueError, KeyError, TypeError):  # a whole model, or a fault that loading will name
        return Path()
