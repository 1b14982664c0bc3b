"""A candidate's side of the builder: its loaders ask the agent for each build, and never run a compiler themselves."""

import base64
import functools
import os
import socket
import tempfile
from typing import Any

from device_agents.judge import own_code
from device_agents.native import core, icd, opencl
from device_agents.sandbox import wire

SIMULATOR = "KERNELFARM_OPENCL_SIMULATOR"  # the variable that names its library, to a worker that is to use it
_CHECKS_AS_CALLS = "--param=asan-instrumentation-with-call-threshold=0"  # inline, an unrolled kernel builds far slower
_SANITIZE = ["-fsanitize=address", "-g1", "-O1", "-fno-omit-frame-pointer", _CHECKS_AS_CALLS]

sources: dict[str, tuple[list[str], dict[str, str]]] = {}  # by library: its C++ lines, and the remarks by line


def install(channel: socket.socket, sanitize: bool = False) -> None:
    core.builders.append(functools.partial(_build, channel, os.getcwd(), sanitize))
    if sanitize and SIMULATOR in os.environ:
        opencl.simulators += icd.devices(os.environ[SIMULATOR], icd.CPU)


def _build(
    channel: socket.socket, scratch: str, sanitize: bool, language: str, order: core.Order
) -> tuple[str, dict[str, Any]]:
    if sanitize and language == "cpp":
        order = order | {"flags": order["flags"] + _SANITIZE}
    wire.send(channel, {"request": "build", "language": language, "order": order})
    reply = wire.receive(channel)
    if "binary" not in reply:
        raise core.CompileError(reply["error"])
    suffix = own_code.HOST_CODE if language == "sycl" else ".so"
    with tempfile.NamedTemporaryFile(suffix=suffix, dir=scratch, delete=False) as file:
        file.write(base64.b64decode(reply["binary"]))
    if language == "cpp":
        lines = order["unit"].partition('#line 1 "kernel.cpp"\n')[2].split("\n")
        sources[file.name] = lines, reply["facts"].get("remarks", {})
    return file.name, reply["facts"]
