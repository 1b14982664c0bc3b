"""Is an output right, and if not, what would help its author to see why?"""

from dataclasses import dataclass

import torch

from device_agents.judge.variants import amplitude

_CHUNK = 1 << 22
_OWN_ERROR_FACTOR = {torch.float16: 4.0, torch.bfloat16: 4.0}  # their own error is mostly the final rounding
_SCALE_FRACTION = {torch.float16: 2**-9, torch.bfloat16: 2**-6, torch.float64: 1e-11}


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@dataclass
class Expected:
    """One output: its right values, flat, and how far from them a kernel may be."""

    values: torch.Tensor
    shape: tuple[int, ...]
    tolerance: float

    def wrong(self, got: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor | None:
        """A mask of the wrong elements of `got`, the output's values at `positions`. None if all is well."""
        want = self.values if positions is None else self.values[positions]
        pairs = list(zip(got.split(_CHUNK), want.split(_CHUNK), strict=True))
        if not got.numel() or all(self._plainly_right(*pair) for pair in pairs):
            return None
        mask = torch.cat([~close(*pair, self.tolerance) for pair in pairs])
        return mask if mask.any() else None

    def _plainly_right(self, got: torch.Tensor, want: torch.Tensor) -> bool:
        if not want.is_floating_point():
            return torch.equal(got, want)
        low, high = torch.aminmax(got - want)
        return bool(low >= -self.tolerance) and bool(high <= self.tolerance)


def close(got: torch.Tensor, want: torch.Tensor, tolerance: float) -> torch.Tensor:
    if not (want.is_floating_point() or want.is_complex()):
        return got == want
    return ((got - want).abs() <= tolerance) | (got == want) | (got.isnan() & want.isnan())


def expect(own: torch.Tensor, exact: torch.Tensor, stated: float | None) -> Expected:
    """From PyTorch's result in the task's precision and in float64. `stated` is the task's own tolerance."""
    flat = own.flatten()
    if not (own.is_floating_point() or own.is_complex()):
        return Expected(flat.clone(), tuple(own.shape), 0.0)
    values = exact.flatten().to(torch.promote_types(own.dtype, torch.float32), copy=True)
    own_error = 0.0
    for mine, right in zip(flat.split(_CHUNK), values.split(_CHUNK), strict=True):
        error = amplitude(as_real(mine - right))
        if not (mine.isfinite().all() and right.isfinite().all()):
            right.copy_(torch.where(mine.isfinite() & right.isfinite(), right, mine))
        own_error = max(own_error, error)
    dtype = as_real(own).dtype
    fraction = stated or _SCALE_FRACTION.get(dtype, 1e-5)
    floor = torch.finfo(dtype).tiny * (2**-10 if dtype is torch.float16 else 1)
    scale = amplitude(as_real(values))
    return Expected(
        values, tuple(own.shape), max(_OWN_ERROR_FACTOR.get(dtype, 10) * own_error, fraction * scale, floor)
    )


def describe(
    expected: Expected,
    got: torch.Tensor,
    mask: torch.Tensor,
    positions: torch.Tensor | None,
    inputs: list[torch.Tensor],
) -> str:
    """How many are wrong, the worst of them, and any pattern. Of very many, an even sample is looked at."""
    count = int(mask.count_nonzero())
    step = -(-count // _CHUNK)
    found = torch.cat([part.nonzero().flatten()[::step] + at * _CHUNK for at, part in enumerate(mask.split(_CHUNK))])
    places = found if positions is None else positions[found]
    mine, right = got[found], expected.values[places]
    wide = torch.complex128 if mine.is_complex() else torch.float64
    error = (mine.to(wide) - right.to(wide)).abs()
    worst = int(error.nan_to_num(float("inf"), float("inf")).argmax())
    index = [int(i) for i in torch.unravel_index(places[worst], expected.shape)] if expected.shape else []
    text = (
        f"{count:,} of {len(got):,} {'values' if positions is None else 'sampled values'} are wrong. "
        f"The worst{' of a sample' * (step > 1)}, at {index}, "
        f"is {mine[worst].item():.8g} and should be {right[worst].item():.8g}"
    )
    if expected.tolerance:
        text += f" (off by {float(error[worst]):.2g}; {expected.tolerance:.2g} is allowed)"
    patterns = _value_patterns(mine, right, error, expected.tolerance) if expected.tolerance else []
    if positions is None and len(found) == count < len(got):
        patterns += _place_patterns(places, expected, inputs)
    return " ".join([text + ".", *patterns])


def _value_patterns(mine: torch.Tensor, right: torch.Tensor, error: torch.Tensor, tolerance: float) -> list[str]:
    if mine.isnan().all():
        return ["All of them are NaN: overflow, 0/0, or memory that was never written (the judge fills it with NaN)."]
    if not mine.isfinite().all():
        return [f"{int((~mine.isfinite()).sum()):,} of them are NaN or infinite."]
    if (mine == 0).all():
        return ["All of them are zero."]
    if not mine.is_complex() and len(mine) > 8:
        ratio = mine.double() / right.double()
        if float(ratio.max() - ratio.min()) < 0.01 * abs(float(ratio.median()) - 1):
            return [f"All of them are {float(ratio.median()):.5g} times the right value."]
    if float(error.max()) < 100 * tolerance:
        return ["The errors are small: a rough approximation, lower precision, or a long sum in one accumulator."]
    return []


def _place_patterns(places: torch.Tensor, expected: Expected, inputs: list[torch.Tensor]) -> list[str]:
    patterns = []
    total = len(expected.values)
    if total - int(places[0]) <= min(256, total // 4):
        patterns.append(f"Only the tail is wrong: the last {total - int(places[0])} elements.")
    elif expected.shape:
        for axis, indices in enumerate(torch.unravel_index(places, expected.shape)):
            low, high, size = int(indices.min()), int(indices.max()), expected.shape[axis]
            if len(places) > 3 and high - low + 1 <= size // 2:
                tail = ": its tail" if high == size - 1 else ""
                patterns.append(f"Along dimension {axis} (size {size}) only {low} to {high} are wrong{tail}.")
    subjects = [(f"input {i}", x.flatten()) for i, x in enumerate(inputs) if tuple(x.shape) == expected.shape]
    for name, values in [("the right value", expected.values), *subjects]:
        if len(places) > 8 and values.is_floating_point() and (values > 0).any() and (values[places] < 0).all():
            return [*patterns, f"It is wrong only where {name} is negative."]
    return patterns
