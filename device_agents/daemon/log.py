"""Where the agent's log goes."""

import logging
import logging.handlers
import os
from pathlib import Path

from device_agents.records import InputError

FILE_BYTES, OLD_FILES = 10 << 20, 3


def start(file: Path | None) -> None:
    """To standard error, or else to `file`, which is rotated."""
    handler: logging.Handler = logging.StreamHandler()
    if file:
        try:
            handler = logging.handlers.RotatingFileHandler(
                file.expanduser(), maxBytes=FILE_BYTES, backupCount=OLD_FILES, encoding="utf-8", errors="replace"
            )
        except OSError as error:
            raise InputError(f"--log: cannot write to {file}: {error.strerror}") from None
    logging.raiseExceptions = False  # on a full disk a line is lost, and no more
    stamp = "" if "JOURNAL_STREAM" in os.environ and not file else "%(asctime)s "  # systemd adds its own
    logging.basicConfig(format=f"{stamp}%(message)s", datefmt="%Y-%m-%d %H:%M:%S", handlers=[handler])
    logging.getLogger("device_agents").setLevel(logging.INFO)
