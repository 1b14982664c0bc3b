"""What kernels call in place of `libdevice`, which differs by vendor, and of `tl.max`, which drops NaN."""

_EXTREME = """\
def nan_{0}imum(a, b):
    return tl.{0}imum(a, b, propagate_nan=tl.PropagateNan.ALL)"""

_FOLD = """\
def nan_{0}(x, axis: tl.constexpr):
    # tl.{0} passes over NaN, and PyTorch does not.
    return tl.{0}(x, axis, keep_dims=True) + tl.sum(tl.where(x != x, x, 0.0), axis, keep_dims=True)"""

_EXPM1 = """\
def expm1_f32(x):
    # Near zero the subtraction would cancel, so Taylor's series takes over.
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040))))))
    return tl.where(tl.abs(x) < 0.35, series, tl.exp(x) - 1.0)"""

_TANH = """\
def tanh_f32(x):
    e = expm1_f32(-2.0 * tl.abs(x))
    size = -e / (e + 2.0)
    return tl.where(x < 0.0, -size, size)"""

_LOG1P = """\
def log1p_f32(x):
    # Near zero the sum would lose x's digits, so the series of 2 atanh(x / (2 + x)) takes over.
    s = x / (2.0 + x)
    t = s * s
    series = 2.0 * s * (1.0 + t * (1 / 3 + t * (1 / 5 + t * (1 / 7 + t * (1 / 9)))))
    return tl.where(tl.abs(x) < 0.35, series, tl.log(1.0 + x))"""

# Each comes before those that it calls.
_SOURCES = {
    "tanh_f32": _TANH,
    "expm1_f32": _EXPM1,
    "log1p_f32": _LOG1P,
    **{f"nan_{op}": _FOLD.format(op) for op in ("max", "min")},
    **{f"nan_{op}imum": _EXTREME.format(op) for op in ("max", "min")},
}


def used_by(source: str) -> list[str]:
    found: list[str] = []
    for name, text in _SOURCES.items():
        if any(f"{name}(" in caller for caller in (source, *found)):
            found.insert(0, f"@triton.jit\n{text}")
    return found
