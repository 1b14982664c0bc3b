"""The child that runs one candidate.

The candidate shares this process, so nothing here is trusted to say that it is right or fast: the referee rules on
values, and the agent keeps a clock of its own. What is found here can only count against the candidate.
"""

import base64
import contextlib
import ctypes
import gc
import os
import re
import socket
from resource import RUSAGE_SELF, getrusage
from time import perf_counter_ns, sleep
from typing import Any

import torch

from device_agents import triton_offline
from device_agents.devices import BACKENDS
from device_agents.judge import build_client, canary, own_code, taskfile, tensors, triton_launches
from device_agents.judge.profiler import Profile
from device_agents.judge.watch import Watch
from device_agents.judge.weights import match_weights
from device_agents.native import core
from device_agents.records import Reason
from device_agents.sandbox import role, wire
from device_agents.sandbox.role import Finding

_trim_heap = getattr(ctypes.CDLL(None), "malloc_trim", lambda keep: None)
_REFUSALS = {"CalledProcessError", "CompilationError", "OutOfResources", "PTXASError"}
_HELD_BYTES = 128 << 20
_IMPORTS_A_JIT = r"(?m)^\s*(import|from) .*\b(numba|cupy|pyopencl|llvmlite|bindings|cutlass|cuda\.core)\b"
_EARLIER_RESULT = "the result of an earlier call, which it overwrites"


def serve(channel: socket.socket) -> None:
    role.answer_calls(channel, Worker(channel))


class Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._scratch = channel, os.getcwd()
        self._held: list[list[torch.Tensor]] = []
        self._results: list[Any] = []
        self._kept: list[torch.Tensor] = []
        self._triton_kernels: list[dict[str, Any]] = []
        self._profile: Profile | None = None
        self._offline = self._called = False

    def explain(self, error: BaseException) -> Finding:
        text = str(error)
        if type(error).__name__ == "CompilationError":  # for a helper's fault, Triton gives only the line that calls it
            text = "\n".join(dict.fromkeys(map(str, triton_offline.causes(error))))
        refused = isinstance(error, core.CompileError) or "Error building extension" in text
        refused = refused or "undefined symbol" in text or (self._offline and triton_offline.is_compile_error(error))
        if refused or _REFUSALS.intersection(kind.__name__ for kind in type(error).__mro__):
            extra = getattr(error, "stderr", None) or ""
            extra = extra.decode(errors="replace") if isinstance(extra, bytes) else extra
            return Finding(Reason.COMPILE_ERROR, f"{text}\n{extra}".strip()[:100_000])
        return role.explain(error)

    def tidy(self, call: str) -> None:
        if call not in ("run", "gather"):  # or the next timed call would pay for new memory
            tensors.give_back(self._backend.TORCH_DEVICE)

    def load(self, task: str, source: str, backend: str, init_seed: int, settings: dict[str, Any], mode: str) -> None:
        """`mode` is "run", "sanitize", or for Triton with no card, "interpret"."""
        self._backend, self._domain, self._sanitized = BACKENDS[backend], settings["domain"], mode == "sanitize"
        self._backend.prepare(settings["allow_tf32"])
        self._offline = mode == "interpret"
        if self._offline:
            triton_offline.interpret()
        build_client.install(self._channel, self._sanitized)
        if not self._backend.HOST_MEMORY:
            self.look_at_canary()
        described = taskfile.run_file("task", task)
        # torch imports cuda.bindings for its own ends, wherever that is installed.
        self._jit_is_own = not own_code.uses_jit() or bool(re.search(_IMPORTS_A_JIT, source))
        module = taskfile.run_file("candidate", source)
        if not isinstance(getattr(module, "ModelNew", None), type) or not issubclass(module.ModelNew, torch.nn.Module):
            raise Finding(Reason.INVALID, "the file must define a class ModelNew(torch.nn.Module)")
        self._model = taskfile.construct(described, module.ModelNew, init_seed)
        torch.set_grad_enabled(False)
        self._backend.synchronize()

    def look_at_canary(self) -> None:
        canary.look(self._backend.TORCH_DEVICE)

    def attach(self, layout: dict[str, Any], fds: list[int]) -> dict[str, str]:
        """Map the arena. Returns the reference's name for each weight that the candidate calls something else."""
        self._layout, self._arena = layout, tensors.Arena(fds[0], layout)
        os.close(fds[0])
        self._names = match_weights(self._model, self._arena.weights)
        self._model.to(self._backend.TORCH_DEVICE).eval()
        own_copies = not self._backend.HOST_MEMORY
        self._slots = [[x.to(self._backend.TORCH_DEVICE, copy=own_copies) for x in slot] for slot in self._arena.slots]
        self._arguments = [tensors.unflatten(layout["input_template"], slot) for slot in self._slots]
        return {own: theirs for own, theirs in self._names.items() if own != theirs}

    def take_weights(self) -> None:
        state = {own: self._arena.weights[theirs] for own, theirs in self._names.items()}
        self._model.load_state_dict(state, strict=False)

    def _outputs(self, result: Any) -> list[torch.Tensor]:
        leaves: list[torch.Tensor] = []
        try:
            template = tensors.flatten(result, leaves, numbers=True)
        except TypeError as error:
            raise Finding(Reason.BAD_OUTPUT, str(error)) from None
        if template != self._layout["output_template"]:
            wanted = _sketch(self._layout["output_template"])
            raise Finding(Reason.BAD_OUTPUT, f"it returned {_sketch(template)}, and the reference returns {wanted}")
        for index, (leaf, like) in enumerate(zip(leaves, self._arena.outputs, strict=True)):
            if type(leaf) not in (torch.Tensor, torch.nn.Parameter) or leaf.layout is not torch.strided:
                raise Finding(
                    Reason.BAD_OUTPUT, f"output {index} is a {type(leaf).__name__}, not a plain, dense tensor"
                )
            if leaf.shape != like.shape or leaf.dtype != like.dtype:
                mine, theirs = (f"{tensors.dtype_name(x)} {list(x.shape)}" for x in (leaf, like))
                raise Finding(Reason.BAD_OUTPUT, f"output {index} is {mine}, and the reference's is {theirs}")
            if leaf.dim() and leaf.device.type != self._backend.TORCH_DEVICE:
                raise Finding(
                    Reason.BAD_OUTPUT, f"output {index} is on {leaf.device}, not {self._backend.TORCH_DEVICE}"
                )
        return leaves

    def check(self, watched: bool, linger: bool) -> None:
        """Call the candidate on the first slot, and copy its outputs to the arena the moment that it returns."""
        watch, inputs, shared = Watch(self._backend.TORCH_DEVICE), self._slots[0], self._arena.slots[0]
        if not self._backend.HOST_MEMORY:
            self._reload(slots=1)
            inputs = self._behind_a_stall(watch) if linger else [watch.guarded(x) if watched else x for x in inputs]
        elif self._sanitized:
            inputs = [x.clone() for x in shared]  # on the heap, where the sanitizer knows their bounds
        with watch if watched else contextlib.nullcontext():
            result = self._model(*tensors.unflatten(self._layout["input_template"], inputs))
        outputs = self._outputs(result)
        # On a card, a copy to the host starts too late to catch another stream at work.
        seen = [x.clone() for x in outputs] if linger and not self._backend.HOST_MEMORY else outputs
        for target, output in zip(self._arena.outputs, seen, strict=True):
            target.copy_(output)
        self._backend.synchronize()
        if linger:
            sleep(0.01)
            if not all(tensors.same_bits(a.cpu(), b) for a, b in zip(outputs, self._arena.outputs, strict=True)):
                raise Finding(Reason.BAD_OUTPUT, "the output was still being written after forward had returned")
        if trespass := watch.trespass():
            raise Finding(Reason.MEMORY_ERROR, trespass)
        for index, (x, target, place) in enumerate(zip(inputs, shared, self._layout["slots"][0], strict=True)):
            if list(x.shape) != place["shape"] or (x.numel() and list(x.stride()) != place["stride"]):
                raise Finding(Reason.INPUT_CHANGED, f"it changed the shape or strides of input {index}")
            if x is not target:
                target.copy_(x)
        if not self._layout["may_alias"]:
            self._require_fresh(outputs, inputs)
        if not self._called and self._backend.HOST_MEMORY:
            own_code.forget(self._scratch)  # only now, since loading a library runs some of it
        self._called = True

    def _behind_a_stall(self, watch: Watch) -> list[torch.Tensor]:
        """Inputs that get their values only after a pause on the current stream, as they may in a real program.

        A stream that does not wait for this one then reads NaN, and one that is not waited for ends too late.
        """
        inputs = [watch.guarded(x, copy=False) for x in self._slots[0]]
        for x in self._arena.outputs:  # the first use of a kernel or a size of block may wait for the whole card
            torch.empty_like(x, device=self._backend.TORCH_DEVICE).clone()
        self._backend.stall()
        return [x.copy_(value) for x, value in zip(inputs, self._slots[0], strict=True)]

    def endure(self, calls: int, seconds: float) -> None:
        """Call it many times over, which brings out what changes with a count: a late cache, a long ring of buffers."""
        until = perf_counter_ns() + seconds * 1e9
        oldest = self._held[0] if self._held else []
        for _ in range(calls):
            outputs = self._outputs(self._model(*self._arguments[0]))
            self._backend.synchronize()
            _require_apart(outputs, oldest, _EARLIER_RESULT)
            if perf_counter_ns() > until:
                break

    def _require_fresh(self, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> None:
        _require_apart(outputs, inputs, "an input")
        _require_apart(outputs, [x for held in self._held for x in held], _EARLIER_RESULT)
        self._held.append(outputs)
        while len(self._held) > 2 and sum(x.nbytes for held in self._held for x in held) > _HELD_BYTES:
            del self._held[len(self._held) // 2]  # the oldest stay, so that a ring of any length comes round to one

    def keep_inputs(self) -> None:
        """Keep the first slot's values, for `library_alone_is_enough` to record a call on."""
        self._kept = [x.clone() for x in self._arena.slots[0]]

    def library_alone_is_enough(self) -> bool:
        """Whether the library calls of a pass on the kept inputs, repeated, give the outputs of the latest `check`.

        That pass comes after the check, or a workspace that outlives a call would still hold the check's result.
        """
        inputs = [x.to(self._backend.TORCH_DEVICE, copy=True) for x in self._kept]
        with Watch(self._backend.TORCH_DEVICE, record=True) as recording:
            result = self._model(*tensors.unflatten(self._layout["input_template"], inputs))
        outputs = self._outputs(result)
        copies = [recording.copies_of(x) for x in inputs]  # a kernel that only hands an input on has done no work
        before = [x.to("cpu", copy=True) for x in outputs]
        for own, others, value in zip(inputs, copies, self._arena.slots[0], strict=True):
            for target in (own, *others):
                target.copy_(value)
        return recording.library_gives(outputs, before, self._arena.outputs)

    def has_native_code(self) -> bool:
        """Whether any code that is not installed software was loaded: a library that it built, or a JIT's output."""
        if self._offline:
            return bool(triton_offline.launches())
        if not self._backend.HOST_MEMORY:
            with triton_launches.recorded() as self._triton_kernels:
                self._call_eagerly()
        return self._uses_jit() or bool(core.kernels or self._triton_kernels or own_code.ranges(self._scratch))

    def ran_native_code(self) -> bool:
        """Whether that code has run since the first call. On a card, only launches through a loader can be seen."""
        if self._triton_kernels:
            return True
        if core.kernels:
            core.launches.clear()
            self._call_eagerly()
            if core.launches or not own_code.ranges(self._scratch):
                return bool(core.launches)
        if not self._backend.HOST_MEMORY or self._uses_jit() or own_code.has_run(self._scratch):
            return True
        self._model(*self._arguments[0])  # there may have been no second call yet
        return own_code.has_run(self._scratch)

    def _uses_jit(self) -> bool:
        return self._jit_is_own and own_code.uses_jit()

    def _call_eagerly(self) -> None:
        """What torch.compile would make of it is no kernel of its own."""
        with torch.compiler.set_stance("force_eager"):
            self._model(*self._arguments[0])
        self._backend.synchronize()

    def resource_use(self) -> list[dict[str, Any]]:
        return [*({"name": name} | use for name, use in core.kernels.items()), *self._triton_kernels]

    def profile(self, latency_ms: float) -> None:
        self._results = []
        # Watched, torch.compile's code runs eagerly, so that what was seen would not be what was timed.
        if not torch._dynamo.utils.counters["stats"]["unique_graphs"]:
            self._profile = Profile(lambda: self._model(*self._arguments[0]), self._backend, latency_ms)

    def profile_report(self) -> dict[str, Any]:
        return self._profile.report(self._scratch) if self._profile else {}

    def rest(self) -> None:
        """Let go of all that checking and timing hold."""
        self._held, self._results, self._kept = [], [], []
        gc.collect()

    def _reload(self, slots: int | None = None) -> None:
        for slot, shared in zip(self._slots[:slots], self._arena.slots[:slots], strict=True):
            for target, value in zip(slot, shared, strict=True):
                target.copy_(value)

    def run(self, reload: bool, shuffle: bool, warm_passes: int, locate: bool) -> dict[str, Any]:
        """One timed call on each slot, after its drift. With `locate`, say where the outputs are, for the agent.

        Passes over the old values come first. Even a millisecond's pause lets a processor's caches and vector units
        go cold, so the agent's cue, which holds the secret of the new values, is awaited only at the last moment.
        """
        model, batch, synchronize = self._model, self._arguments, self._backend.synchronize
        if reload:
            self._reload()
        if shuffle:
            self._results = []
            self._spacer = torch.empty(1024 + int.from_bytes(os.urandom(2)), dtype=torch.uint8)
            _trim_heap(0)
        for _ in range(warm_passes):
            self._results = []
            self._results = [model(*arguments) for arguments in batch]
        synchronize()
        wire.send(self._channel, {"ready": True})
        rates = wire.receive(self._channel)["rates"]
        for slot, slot_rates in zip(self._slots, rates, strict=True):
            tensors.drift(slot, slot_rates, self._domain)
        self._backend.before_timing(self._slots[0])
        preempted = getrusage(RUSAGE_SELF).ru_nivcsw
        started = perf_counter_ns()
        self._results = []  # a caller pays for freeing outputs too
        self._results = [model(*arguments) for arguments in batch]
        synchronize()
        elapsed = perf_counter_ns() - started
        disturbed = getrusage(RUSAGE_SELF).ru_nivcsw > preempted
        self._results = [self._outputs(result) for result in self._results]
        places = [[[x.data_ptr(), *x.stride()] for x in outputs] for outputs in self._results] if locate else None
        return {"ns": elapsed, "disturbed": disturbed, "places": places}

    def gather(self, positions: list[list[int]]) -> list[list[str]]:
        """The latest outputs at these flat positions, where the agent cannot read them itself."""
        columns = []
        for outputs, at in zip(zip(*self._results, strict=True), positions, strict=True):
            index = torch.tensor(at, dtype=torch.int64, device=outputs[0].device)
            values = torch.stack([x.take(index) for x in outputs]).cpu()  # one wait for the card, not one a call
            columns.append([base64.b64encode(row.view(torch.uint8).numpy()).decode() for row in values])
        return [list(row) for row in zip(*columns, strict=True)]


def _require_apart(outputs: list[torch.Tensor], others: list[torch.Tensor], what: str) -> None:
    for index, output in enumerate(outputs):
        if any(_overlap(output, other) for other in others):
            raise Finding(Reason.BAD_OUTPUT, f"output {index} shares memory with {what}; return a new tensor")


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not a.numel() or not b.numel() or a.device != b.device:
        return False

    def end(x: torch.Tensor) -> int:
        return x.data_ptr() + x.element_size() * (
            1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
        )

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _sketch(template: Any) -> str:
    if isinstance(template, list):
        return f"({', '.join(map(_sketch, template))})"
    if isinstance(template, dict):
        return f"a {template['leaf']}" if "leaf" in template else f"a dict of {', '.join(template['items'])}"
    return repr(template)
