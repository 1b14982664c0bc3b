"""See which Triton kernels a call launches. Every vendor's Triton shares the code that is watched here."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def recorded() -> Iterator[list[dict[str, Any]]]:
    """Gives a list that gets each launch's name and resource use. Outside the block, launches cost no more."""
    launches: list[dict[str, Any]] = []
    compiled = getattr(sys.modules.get("triton.compiler.compiler"), "CompiledKernel", None)
    if compiled is None:
        yield launches
        return
    describe, seen = compiled.launch_metadata, []

    def noting(kernel: Any, *arguments: Any) -> Any:
        seen.append(kernel)
        return describe(kernel, *arguments)

    compiled.launch_metadata = noting
    try:
        yield launches
    finally:
        compiled.launch_metadata = describe
        for kernel in seen:  # only now, since a kernel's registers are known once it is loaded
            use = {"registers": getattr(kernel, "n_regs", None), "spills": getattr(kernel, "n_spills", None)}
            use["threads"] = kernel.metadata.num_warps * getattr(kernel.metadata, "warp_size", 32)
            launches.append({"name": kernel.name, "shared_bytes": kernel.metadata.shared} | use)
