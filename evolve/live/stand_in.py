"""Put operators in the place of a module's `forward`, for the calls that they were verified on."""

import types
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree

from device_agents.exported.operators import Operator
from evolve.live.capture import Captured, attribute, filled


@dataclass(frozen=True, eq=False)
class Route:
    operator: Operator
    captured: Captured
    in_training_too: bool

    def __deepcopy__(self, memo: object) -> "Route":
        return self

    def attempt(self, module: torch.nn.Module, leaves: list[Any], spec: pytree.TreeSpec) -> list[Any] | None:
        """The result's leaves, or None if this is not its call."""
        known = self.captured
        blanked = [... if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        if [*map(type, blanked)] != [*map(type, known.leaves)] or blanked != known.leaves or spec != known.spec:
            return None
        try:
            weights = [attribute(module, each) if isinstance(each, str) else each for each in known.weights]
        except AttributeError:  # its own code makes it on the first call
            return None
        if not self.in_training_too and any(part.training for part in module.modules()):
            self.operator.note_training(weights)
            return None
        tensors = zip((leaf for leaf in leaves if isinstance(leaf, torch.Tensor)), known.with_gaps, strict=True)
        result = self.operator.attempt([x.clone() if has_gaps else x for x, has_gaps in tensors], weights)
        return None if result is None else filled(known.result_leaves, pytree.tree_leaves(result))


class StandIn:
    """A saved model keeps its own code and not the kernels, and so does one that torch.compile is tracing."""

    def __init__(self, module: torch.nn.Module, routes: list[Route], own: Any = None) -> None:
        self.module, self.routes, self._own = module, routes, own

    def __reduce__(self) -> Any:
        return StandIn, (self.module, [], self._own)

    def __deepcopy__(self, memo: dict[int, Any]) -> "StandIn":
        return StandIn(memo.get(id(self.module), self.module), list(self.routes), self._own)

    @property
    def __wrapped__(self) -> Any:
        return self._own or types.MethodType(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            leaves, spec = pytree.tree_flatten((args, kwargs))
            for route in self.routes:
                if (result := route.attempt(self.module, leaves, spec)) is not None:
                    return pytree.tree_unflatten(result, route.captured.result_spec)
        return self._own(*args, **kwargs) if self._own else type(self.module).forward(self.module, *args, **kwargs)


def install(module: Any, route: Route) -> None:
    if not isinstance(module.forward, StandIn):
        module.forward = StandIn(module, [], vars(module).get("forward"))
    module.forward.routes.append(route)
