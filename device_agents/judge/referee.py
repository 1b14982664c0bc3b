"""The child that holds a task's reference. It fills a worker's inputs and rules on its outputs, out of its reach."""

import base64
import dataclasses
import os
import random
import socket
import time
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from device_agents.devices import BACKENDS
from device_agents.judge import canary, compare, taskfile, tensors, variants
from device_agents.judge.compare import Expected
from device_agents.judge.reference import Case, Reference
from device_agents.judge.taskfile import TaskError
from device_agents.judge.tensors import Arena, dtype_name
from device_agents.records import Reason, TaskInfo, TensorSpec
from device_agents.sandbox import role

TIMED_WEIGHTS = "first"
_SAMPLED_POSITIONS = 256
_MAX_BATCH = 32
# For data about the size of a core's cache, the physical pages that a process happens to get move its times by a
# tenth. New ones in each round turn that bias into noise, which the interval covers.
_UNCOUNTED = {  # by PyTorch's own table
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)
}
_SHUFFLED_BYTES = 8 << 20

Ruling = dict[str, str] | None  # a reason and a message, or None when all is well


def serve(channel: socket.socket) -> None:
    torch.set_grad_enabled(False)
    role.answer_calls(channel, Referee())


def _ruling(reason: Reason, message: str) -> Ruling:
    return {"reason": reason, "message": message}


class Referee:
    def explain(self, error: BaseException) -> role.Finding:
        return role.Finding(Reason.INVALID, str(error)) if isinstance(error, TaskError) else role.explain(error)

    def tidy(self, call: str) -> None:
        tensors.give_back(self._backend.TORCH_DEVICE)

    def open(self, source: str, backend: str, secret: str, init_seed: int, memory_bytes: int) -> dict[str, Any]:
        """Load the task, and describe it and the arena that a worker needs for it."""
        self._backend = BACKENDS[backend]
        needed = taskfile.refuse_if_too_big(source, memory_bytes)
        self._backend.prepare(taskfile.read_settings(taskfile.run_file("task", source)).allow_tf32)
        if not self._backend.HOST_MEMORY:
            self.look_at_canary()
            taskfile.refuse_if_too_big(source, 2 * self._backend.free_bytes())  # half the copies stay on the host
        reference = self._reference = Reference(source, self._backend.TORCH_DEVICE, secret, init_seed)
        self._case_budget = min(max(memory_bytes - needed, 0) // 4, 16 * needed)
        self._cases: dict[tuple[str, ...], Case | None] = {}
        self._arenas: dict[int, Arena] = {}
        self._timed: dict[int, list[list[list[torch.Tensor]]]] = {}
        self._draws = [reference.draw("first"), reference.draw("second")]
        inputs = self._draws[0]
        if not all(output.isfinite().all() for output in reference.run(inputs, TIMED_WEIGHTS)):
            reference.keep_signs = True
        outputs, seconds, aliases = self._study(inputs)
        reference.has_float64 = reference.run_exactly(inputs, TIMED_WEIGHTS) is not None
        self._amplitudes = {
            i: variants.amplitude(inputs[i]) for i in reference.quantities if inputs[i].isfinite().all()
        }
        weights = reference.weights(TIMED_WEIGHTS)
        moved = sum(x.nbytes for x in (*inputs, *outputs))
        batch_bytes = (1 if self._backend.HOST_MEMORY else 64) << 20
        self._batch = max(1, min(_MAX_BATCH, round(2e-3 / seconds), batch_bytes // max(moved, 1)))
        planner = tensors.Planner()
        self._layout: dict[str, Any] = {
            "slots": [[planner.place(x) for x in inputs] for _ in range(self._batch)],
            "outputs": [planner.place(x, contiguous=True) for x in outputs],
            "weights": {name: planner.place(x) for name, x in weights.items()},
            "size": planner.size,
            "input_template": reference.input_template,
            "output_template": reference.output_template,
            "may_alias": aliases,
            "shuffles": self._backend.HOST_MEMORY and moved * self._batch <= _SHUFFLED_BYTES,
            "drifts": bool(self._amplitudes) and not self._changes_inputs,
        }
        with FlopCounterMode(display=False, custom_mapping=_UNCOUNTED) as counter:
            counter.mod_tracker.__exit__()  # its hooks, which count by module, break a reference that takes gradients
            reference.run(inputs, TIMED_WEIGHTS)
        info = TaskInfo(
            inputs=tuple(
                TensorSpec(f"input {at}", tuple(place["shape"]), place["dtype"], tuple(place["stride"]))
                for at, place in enumerate(self._layout["slots"][0])
            ),
            outputs=tuple(TensorSpec(f"output {at}", tuple(x.shape), dtype_name(x)) for at, x in enumerate(outputs)),
            weights=tuple(TensorSpec(name, tuple(x.shape), dtype_name(x)) for name, x in weights.items()),
            arguments=reference.input_template,
            returns=reference.output_template,
            changes_inputs=self._changes_inputs,
            flops=counter.get_total_flops(),
            bytes_moved=moved + sum(x.nbytes for x in weights.values()),
            warnings=tuple(self._warnings(outputs)),
        )
        shapes = [repr(values) for values in reference.settings.extra_shapes]  # JSON would turn tuples into lists
        settings = dataclasses.asdict(reference.settings) | {"extra_shapes": shapes}
        return {"info": dataclasses.asdict(info), "layout": self._layout, "settings": settings, "needed": needed}

    def look_at_canary(self) -> None:
        canary.look(self._backend.TORCH_DEVICE)

    def _study(self, inputs: list[torch.Tensor]) -> tuple[list[torch.Tensor], float, bool]:
        """The outputs, the time of a call, and whether an output is a view of something that the call did not make."""
        reference = self._reference
        arguments = reference.on_device(inputs)
        torch.manual_seed(1)
        untouched = torch.get_rng_state()
        first = reference.call(arguments, TIMED_WEIGHTS)
        drew = not torch.equal(untouched, torch.get_rng_state())
        if not first:
            raise TaskError("Model.forward returns no tensor")
        outputs = [x.detach().to("cpu", copy=True) for x in first]
        self._changes_inputs = not all(tensors.same_bits(a.cpu(), b) for a, b in zip(arguments, inputs, strict=True))
        again = reference.on_device(inputs)
        started = time.perf_counter()
        second = reference.call(again, TIMED_WEIGHTS)
        self._backend.synchronize()
        seconds = time.perf_counter() - started
        for a, b in zip(outputs, second, strict=True):
            slack = dataclasses.replace(plain := compare.expect(a, a, None), tolerance=10 * plain.tolerance)
            if a.shape != b.shape or slack.wrong(b.cpu().flatten()) is not None:
                cause = "draws random numbers" if drew else "is random, or keeps state between calls"
                raise TaskError(
                    f"the reference {cause}: it gave two results for one input, so no kernel can be checked. "
                    "Pass the noise or state in through get_inputs(), and let dropout follow self.training"
                )
        older = {x.untyped_storage().data_ptr() for x in (*again, *first) if x.numel()}
        return outputs, seconds, any(x.untyped_storage().data_ptr() in older for x in second)

    def _warnings(self, outputs: list[torch.Tensor]) -> list[str]:
        reference, warnings = self._reference, []
        if not reference.has_float64:
            warnings.append("The reference does not run in float64, so kernels are compared with its own result.")
        if self._changes_inputs:
            warnings.append("The reference changes its inputs. Kernels may too, and only their outputs are checked.")
        cases = (self._case(variant, "first", TIMED_WEIGHTS) for variant in ("own", "signed", "large"))
        if all(e.wrong(torch.zeros_like(e.values)) is None for case in cases if case for e in case.expected):
            warnings.append("Zeros would pass as this task's output, so a speed-up on it may mean nothing.")
        # Two draws may well give one shape by chance.
        for case in filter(None, (self._case(variant, "first", TIMED_WEIGHTS) for variant in ("negative", "shifted"))):
            _require_same_shapes([item.shape for item in case.expected], outputs)
        first, second = self._draws
        for index in range(len(first)):
            others = [second[index]]
            if index in reference.quantities:
                others.append(variants.vary("large", second[index], reference.settings.domain))
            if not tensors.same_bits(first[index], second[index]) and not any(
                self._differs([*first[:index], other, *first[index + 1 :]], outputs) for other in others
            ):
                warnings.append(f"The output does not depend on input {index}, so a kernel may skip it.")
        return warnings

    def _differs(self, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
        try:
            self._reference.try_on_host(inputs, TIMED_WEIGHTS)
            results = self._reference.run(inputs, TIMED_WEIGHTS)
        except (RuntimeError, ValueError, AssertionError):
            return True
        _require_same_shapes([x.shape for x in results], outputs)
        own = self._case("own", "first", TIMED_WEIGHTS)
        assert own is not None
        return any(e.wrong(x.flatten()) is not None for e, x in zip(own.expected, results, strict=True))

    def attach(self, key: int, fds: list[int]) -> None:
        """Map a worker's arena, and put the constructor's own weights in it."""
        self._arenas[key] = Arena(fds[0], self._layout)
        os.close(fds[0])
        self._put_weights(key, self._reference.initial_weights())

    def detach(self, keys: list[int]) -> None:
        for key in keys:
            self._arenas.pop(key, None)

    def put_weights(self, key: int, weights: str) -> None:
        self._put_weights(key, self._reference.weights(weights))

    def _put_weights(self, key: int, weights: dict[str, torch.Tensor]) -> None:
        for name, value in weights.items():
            self._arenas[key].weights[name].copy_(value)

    def _case(self, *recipe: str) -> Case | None:
        if recipe not in self._cases:
            self._cases[recipe] = self._reference.case(*recipe)
            if self._backend.TORCH_DEVICE != "cpu":  # or float64's memory would stay ours, and be lost to candidates
                getattr(torch, self._backend.TORCH_DEVICE).empty_cache()
        case = self._cases.pop(recipe)
        self._cases[recipe] = case
        while len(self._cases) > 1 and (
            len(self._cases) > 32 or sum(kept.nbytes for kept in self._cases.values() if kept) > self._case_budget
        ):
            del self._cases[next(iter(self._cases))]
        return case

    def put_case(self, key: int, recipe: list[str]) -> str | None:
        """Fill the first slot with the case (variant, draw, weights). Returns its label; None if it does not apply."""
        case, arena = self._case(*recipe), self._arenas[key]
        if case is None:
            return None
        arena.set_guards()
        for target, value in zip(arena.slots[0], case.inputs, strict=True):
            target.copy_(value)
        return case.label

    def rule_on_case(self, key: int, recipe: list[str]) -> Ruling:
        case, arena = self._case(*recipe), self._arenas[key]
        assert case is not None
        if (index := arena.broken_guard()) is not None:
            return _ruling(Reason.MEMORY_ERROR, f"it wrote outside input {index}")
        for index, (now, before) in enumerate(zip(arena.slots[0], case.inputs, strict=True)):
            if not self._changes_inputs and not tensors.same_bits(now, before):
                return _ruling(Reason.INPUT_CHANGED, f"it changed input {index}; inputs must be left as they were")
        return self._rule(case, [output.flatten() for output in arena.outputs], [None] * len(arena.outputs))

    def _rule(self, case: Case, outputs: list[torch.Tensor], positions: list[Any]) -> Ruling:
        for index, (expected, got, at) in enumerate(zip(case.expected, outputs, positions, strict=True)):
            mask = expected.wrong(got, at)
            if mask is not None and (mask := self._reference.excuse_jumps(case, index, got, mask, at)).any():
                which = f"in output {index}, " if len(outputs) > 1 else ""
                return _ruling(Reason.WRONG_RESULT, which + compare.describe(expected, got, mask, at, case.inputs))
        return None

    # A visit is a worker's turn on the clock. In each of its steps, every slot holds values new to that worker.

    def _step(self, visit: int, step: int, slot: int) -> tuple[list[torch.Tensor] | None, list[float | None]]:
        """What to copy into a slot first, if anything, and the rates at which its tensors then drift."""
        rng = random.Random(self._reference.seed("drift", visit, step, slot))
        restart = step == 0 or self._changes_inputs
        # Shrinking more than we then grow keeps values within the task's own range.
        rate = rng.uniform(0.02, 0.05) if step % 2 and not restart else -rng.uniform(0.05, 0.1)
        rates = [rate / self._amplitudes[i] if i in self._amplitudes else None for i in range(len(self._draws[0]))]
        if not self._amplitudes:
            return self._reference.draw(visit, step, slot), rates
        return (self._draws[(visit + step + slot) % 2] if restart else None), rates

    def stage(self, key: int, visit: int, step: int) -> dict[str, Any]:
        """Refill the slots if this step starts afresh, and give the rates by which the worker must then drift them."""
        if step == 0 and self._layout["shuffles"]:
            self._arenas[key].renew_pages()
        orders = [self._step(visit, step, number) for number in range(self._batch)]
        for slot, (start, _) in zip(self._arenas[key].slots, orders, strict=True):
            for target, value in zip(slot, start, strict=True) if start else ():
                target.copy_(value)
        return {"refilled": orders[0][0] is not None, "rates": [rates for _, rates in orders]}

    def positions(self, visit: int) -> list[list[int]]:
        """For each output, the flat positions that are checked during this visit."""
        rng = random.Random(self._reference.seed("positions", visit))
        sizes = [torch.Size(place["shape"]).numel() for place in self._layout["outputs"]]
        return [
            list(range(n)) if n <= _SAMPLED_POSITIONS else [0, n - 1, *rng.sample(range(n), _SAMPLED_POSITIONS - 2)]
            for n in sizes
        ]

    def _replay(self, visit: int, steps: int) -> Any:
        for slot in range(self._batch):
            inputs: list[torch.Tensor] = []
            for step in range(steps):
                start, rates = self._step(visit, step, slot)
                inputs = inputs if start is None else self._reference.on_device(start)
                tensors.drift(inputs, rates, self._reference.settings.domain)
                yield slot, step, inputs

    def rule_on_visit(self, visit: int, samples: list[list[list[str]]]) -> Ruling:
        """`samples` holds, by step, slot and output, the bytes that were found at `positions(visit)`."""
        reference, own = self._reference, self._case("own", "first", TIMED_WEIGHTS)
        assert own is not None
        positions = [torch.tensor(chosen, dtype=torch.int64) for chosen in self.positions(visit)]
        if visit not in self._timed or len(self._timed[visit][0]) < len(samples):
            self._timed = dict(list(self._timed.items())[-200:])
            kept: list[list[list[torch.Tensor]]] = [[] for _ in range(self._batch)]
            for slot, _, inputs in self._replay(visit, len(samples)):
                outputs = reference.call(reference.on_device(inputs) if self._changes_inputs else inputs, TIMED_WEIGHTS)
                kept[slot].append([x.flatten()[at].cpu() for x, at in zip(outputs, positions, strict=True)])
            self._timed[visit] = kept

        def found(slot: int, step: int) -> list[torch.Tensor]:
            pairs = zip(samples[step][slot], self._timed[visit][slot][step], strict=True)
            return [_decode(text, like) for text, like in pairs]

        # PyTorch's own result settles nearly every call. Float64 is computed only for the rest.
        doubtful = {
            (slot, step)
            for slot, by_step in enumerate(self._timed[visit])
            for step, wanted in enumerate(by_step[: len(samples)])
            for got, want, rule in zip(found(slot, step), wanted, own.expected, strict=True)
            if Expected(want, rule.shape, rule.tolerance).wrong(got) is not None
        }
        for slot, step, inputs in self._replay(visit, len(samples)) if doubtful else ():
            if (slot, step) in doubtful:
                inputs = [x.cpu() for x in inputs]
                case = Case("", inputs, TIMED_WEIGHTS, reference.expect(inputs, TIMED_WEIGHTS))
                for item, rule in zip(case.expected, own.expected, strict=True):
                    item.tolerance = max(item.tolerance, rule.tolerance)
                if ruling := self._rule(case, found(slot, step), list(positions)):
                    return ruling
        return None


def _require_same_shapes(shapes: list[Any], outputs: list[torch.Tensor]) -> None:
    if list(map(tuple, shapes)) != [tuple(x.shape) for x in outputs]:
        raise TaskError("the shape of the output depends on the values of the inputs, which cannot be judged")


def _decode(text: str, like: torch.Tensor) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=like.dtype) if like.numel() else like
