"""The custom operator around a task's kernels. What no kernel was verified on goes to the reference."""

import inspect
import re
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from device_agents.exported.kernels import Kernel, constructed, flattened, module_from, plain_tensors, rebuilt

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MODAL = (torch.nn.modules.batchnorm._NormBase, torch.nn.modules.dropout._DropoutNd, torch.nn.RReLU)


def settings_of(model_class: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    """A constructor's arguments as text, however they were passed."""
    bound = inspect.signature(model_class.__init__).bind(None, *args, **kwargs)
    bound.apply_defaults()
    return repr(list(bound.arguments.values()))


def _fresh(outputs: Sequence[torch.Tensor], given: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """An operator's outputs share no memory, and have the strides that it promised."""
    seen, result = {x.untyped_storage().data_ptr() for x in given}, []
    for x in outputs:
        stride = torch.empty(x.shape, device="meta").stride()
        if x.untyped_storage().data_ptr() in seen or x.storage_offset() or not x.is_contiguous():
            x = x.clone(memory_format=torch.contiguous_format)
        seen.add(x.untyped_storage().data_ptr())
        result.append(x if x.stride() == stride else x.as_strided(x.shape, stride))
    return result


def _form_of_the_result(source: str) -> tuple[Any, list[tuple[int | None, Any]], int]:
    """Its containers, or None for a bare tensor; each leaf, as an output's place or a value; and how many outputs."""

    def run(purpose: str) -> Any:
        task = module_from(f"{source}\n# {purpose}\n")  # a module to itself, as it may keep tensors
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return constructed(task.Model, task)(*task.get_inputs())

    try:
        with torch.device("meta"):
            result = run("shapes")
    except Exception:  # it needs values
        result = run("values")
    leaves, spec = tree_flatten(result)
    leaves = [torch.tensor(at) if isinstance(x, torch.Tensor) else x for at, x in enumerate(leaves)]
    outputs: list[torch.Tensor] = []
    flattened(tree_unflatten(leaves, spec), outputs)
    order = [int(x) for x in outputs]
    places: list[Any] = [(order.index(at), None) if at in order else (None, x) for at, x in enumerate(leaves)]
    return None if isinstance(result, torch.Tensor) else spec, places, len(outputs)


class Operator:
    """For one set of the constructor's arguments. `op` takes the tensor inputs, then the weights, as in `eval()`."""

    def __init__(self, name: str, task: Any, call: dict[str, Any], source: str) -> None:
        self.settings = settings_of(task.Model, task.get_init_inputs() or [], {})
        self.arguments, self._changes_inputs = call["arguments"], call["changes_inputs"]
        self._result_spec, self._result_leaves, outputs = _form_of_the_result(source)
        while hasattr(torch.ops.kernelfarm, name):  # to register it again would destroy the one that is in use
            name += "_again"
        model = constructed(task.Model, task)
        self.named = dict(model.named_parameters(remove_duplicate=False))
        self._learnt = len({id(each) for each in self.named.values()})
        self.named |= dict(model.named_buffers(remove_duplicate=False)) | plain_tensors(model)
        distinct = list(dict.fromkeys(map(id, self.named.values())))
        self._places = {name: distinct.index(id(each)) for name, each in self.named.items()}
        firsts = {at: name for name, at in reversed(self._places.items())}
        self.paths = [firsts[at].split(".") for at in range(len(distinct))]
        self.depends_on_mode = bool(re.search(r"[.\"']training\b", source)) or any(
            isinstance(part, _MODAL) or hasattr(part, "dropout") for part in model.modules()
        )
        self._model, self._lock = model, threading.RLock()
        self.forward: list[Kernel] = []
        self.backward: list[Kernel] = []
        self._inputs = repr(self.arguments).count("'leaf'")
        names = [f"input{at}" for at in range(self._inputs)]
        names += [
            "weight_" + re.sub(r"\W", "_", f"{at}_{'_'.join(path)}", flags=re.A) for at, path in enumerate(self.paths)
        ]
        parameters = ", ".join(f"Tensor {each}" for each in names)
        self._single = outputs == 1
        schema = f"({parameters}) -> " + ("Tensor" if self._single else f"({', '.join(['Tensor'] * outputs)})")
        self.op: Any = torch.library.custom_op(f"kernelfarm::{name}", self._run, mutates_args=(), schema=schema)
        self.op.register_fake(self._forms)
        self.op.register_autograd(self._differentiate, setup_context=self._save)
        self._backward_op: Any = torch.library.custom_op(
            f"kernelfarm::{name}_backward", self._run_backward, mutates_args=(),
            schema="(Tensor[] tensors, Tensor[] grads) -> Tensor[]",
        )  # fmt: skip
        self._backward_op.register_fake(
            lambda tensors, grads: [tensors[at].new_empty(tensors[at].shape) for at in self._differentiable(tensors)]
        )

    def weights_of(self, model: torch.nn.Module) -> list[torch.Tensor]:
        weights = []
        for path in self.paths:
            found: Any = model
            for name in path:
                found = getattr(found, name)
            weights.append(found)
        return weights

    def attempt(self, inputs: list[torch.Tensor], weights: list[torch.Tensor]) -> Any:
        """The result, or None where the caller had better run its own code."""
        tensors = [*inputs, *weights]
        if self._changes_inputs or not tensors or not all(isinstance(x, torch.Tensor) for x in weights):
            return None
        needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if needs_grad and any(x.requires_grad for x in weights[self._learnt :]):
            return None
        kernel = self._choose(self.backward if needs_grad else self.forward, inputs, weights)
        if kernel is None or torch.is_autocast_enabled(tensors[0].device.type):
            return None
        if torch.compiler.is_compiling():
            if kernel.evidence["is_baseline"]:
                return None
        elif (
            torch._C._are_functorch_transforms_active()
            or any(type(x) not in _PLAIN for x in tensors)
            or torch.autograd.forward_ad._current_level >= 0
        ):
            return None
        elif not needs_grad and not torch.jit.is_tracing():  # the dispatcher would add some tens of microseconds
            return self._result(kernel.run(inputs, weights))
        outputs = self.op(*tensors)
        return self._result([outputs] if self._single else list(outputs))

    def _result(self, outputs: list[torch.Tensor]) -> Any:
        if self._result_spec is None:
            return outputs[0]
        return tree_unflatten(
            [value if at is None else outputs[at] for at, value in self._result_leaves], self._result_spec
        )

    def note_training(self, weights: list[torch.Tensor]) -> None:
        if not torch.compiler.is_compiling():
            for kernel in (*self.forward, *self.backward):
                kernel.forget(weights)

    def _choose(self, kernels: list[Kernel], inputs: Sequence[Any], weights: Sequence[Any]) -> Kernel | None:
        for kernel in kernels:
            if kernel.fits(inputs, weights):
                return kernel
        return None

    def _reference(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        inputs = [x.clone() if self._changes_inputs else x for x in tensors[: self._inputs]]
        state = {name: tensors[self._inputs + at] for name, at in self._places.items()}
        outputs: list[torch.Tensor] = []
        with self._lock:
            arguments = tuple(rebuilt(self.arguments, inputs))
            flattened(torch.func.functional_call(self._model, state, arguments, tie_weights=False), outputs)
        return outputs

    def _packed(self, outputs: list[torch.Tensor]) -> Any:
        return outputs[0] if self._single else tuple(outputs)

    def _run(self, *tensors: torch.Tensor) -> Any:
        inputs, weights = tensors[: self._inputs], tensors[self._inputs :]
        kernel = (
            None if torch.is_autocast_enabled(tensors[0].device.type) else self._choose(self.forward, inputs, weights)
        )
        return self._packed(_fresh(kernel.run(inputs, weights) if kernel else self._reference(*tensors), tensors))

    def _forms(self, *tensors: torch.Tensor) -> Any:
        return self._packed([x.new_empty(x.shape) for x in self._reference(*tensors)])

    def _differentiable(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return [at for at, x in enumerate(tensors[: self._inputs + self._learnt]) if x.is_floating_point()]

    def _save(self, ctx: Any, inputs: Sequence[torch.Tensor], output: Any) -> None:
        ctx.save_for_backward(*inputs)
        ctx.real = [x.is_floating_point() for x in ([output] if self._single else output)]

    def _differentiate(self, ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = list(ctx.saved_tensors)
        given = [grad.contiguous() for grad, real in zip(grads, ctx.real, strict=True) if real]
        places = self._differentiable(tensors)

        def run(*values: torch.Tensor) -> list[torch.Tensor]:
            chosen = dict(zip(places, values, strict=True))
            outputs = self._reference(*(chosen.get(at, x) for at, x in enumerate(tensors)))
            return [x for x in outputs if x.is_floating_point()]

        # With gradients on, the caller wants to differentiate these again, which a kernel cannot offer.
        inputs, weights = [*tensors[: self._inputs], *given], tensors[self._inputs :]
        if not torch.is_grad_enabled() and self._choose(self.backward, inputs, weights):
            found = self._backward_op(tensors, given)
        else:
            found = torch.func.vjp(run, *(tensors[at] for at in places))[1](given)
        by_place = dict(zip(places, found, strict=True))
        return tuple(by_place.get(at) for at in range(len(tensors)))

    def _run_backward(self, tensors: list[torch.Tensor], grads: list[torch.Tensor]) -> list[torch.Tensor]:
        inputs, weights = [*tensors[: self._inputs], *grads], tensors[self._inputs :]
        if (kernel := self._choose(self.backward, inputs, weights)) is None:
            raise ValueError("no backward kernel was verified on these tensors; differentiate the forward operator")
        return _fresh(kernel.run(inputs, weights), [*tensors, *grads])


def operators_from(evidence: dict[str, Any], tasks: Sequence[str], sources: Sequence[str]) -> list[Operator]:
    """One for each set of arguments that are not tensors, that of the task's own sizes first."""
    found: dict[str, Operator] = {}
    for form in evidence["forms"]:
        task, call = module_from(tasks[form["task"]]), form["call"]
        key = repr((task.get_init_inputs(), call["arguments"]))
        if key not in found:
            name = evidence["operator"] + (f"_{len(found)}" if found else "")
            found[key] = Operator(name, task, call, tasks[form["task"]])
        operator = found[key]
        for each in form["kernels"]:
            kernel = Kernel(each, sources[each["source"]], module_from(tasks[each["task"]]), operator.named)
            (operator.backward if each["backward"] else operator.forward).append(kernel)
    return list(found.values())


def through(operators: Sequence[Operator], places: Sequence[int], model: torch.nn.Module, args: Sequence[Any]) -> Any:
    """The result from the first of the operators at `places` that applies, or None."""
    inputs: list[torch.Tensor] = []
    arguments = flattened(args, inputs)
    for at in places:
        operator = operators[at]
        if operator.depends_on_mode and any(part.training for part in model.modules()):
            operator.note_training(operator.weights_of(model))
        elif arguments == operator.arguments:
            return operator.attempt(inputs, operator.weights_of(model))
    return None
