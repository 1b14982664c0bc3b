"""`load_sycl`: build SYCL from a string with icpx, and call its host functions with tensors."""

import ctypes
import functools
import math
import mmap
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from device_agents.native import binding, core, icd, icpx

# Each entry point is called through a guard, which returns null or an exception's text. "!" marks a device's refusal.
_GUARD = """\
#line 1 "loader.cpp"
namespace kernelfarm {
static sycl::queue& processor() {
    static auto* queue = new sycl::queue(
        sycl::cpu_selector_v, [](sycl::exception_list all) { for (auto& one : all) std::rethrow_exception(one); },
        sycl::property::queue::in_order());
    return *queue;
}
template <class Work> static const char* attempt(Work work) {
    static thread_local std::string text;
    try {
        work();
        return nullptr;
    } catch (const sycl::exception& error) {
        const auto code = error.code();
        const bool refused = code == sycl::errc::nd_range || code == sycl::errc::kernel_not_supported
            || code == sycl::errc::build || std::string(error.what()).find("local memory") != std::string::npos;
        text = std::string(refused ? "!" : " ") + error.what();
    } catch (const std::exception& error) {
        text = std::string(" ") + error.what();
    } catch (...) {
        text = " an exception that is not a std::exception";
    }
    return text.c_str();
}
template <auto entry, class... Given> static void* guard(void (*)(sycl::queue&, Given...)) {
    return (void*)+[](sycl::queue* queue, Given... given) {
        const char* failure = attempt([&] { entry(queue ? *queue : processor(), given...); });
        const char* late = queue ? nullptr : attempt([] { processor().wait_and_throw(); });
        return late ? late : failure;
    };
}
template <auto> static void* guard(std::nullptr_t) { return nullptr; }
}
extern "C" const char* kernelfarm_start() { return kernelfarm::attempt(kernelfarm::processor); }
"""
# The null stands in for an entry point that an `#if` left out.
_ENTRY = """\
namespace kernelfarm::absent {{ constexpr std::nullptr_t {name} = nullptr; }}
namespace {space} {{ using namespace kernelfarm::absent; }}
extern "C" void* kernelfarm_entry_{name}() {{ return kernelfarm::guard<{space}::{name}>({space}::{name}); }}
"""
# On a processor SYCL launches through OpenCL. `watcher` answers 0 to go on, 1 or 1 to pass the launch over.
_SPY = """\
#include <stddef.h>
thread_local int (*watcher)(void*, void*, unsigned, const size_t*);
extern "C" void kernelfarm_watch(decltype(watcher) given) { watcher = given; }
extern "C" int clEnqueueNDRangeKernel(void*** queue, void* kernel, unsigned dimensions, size_t* offset, size_t* whole,
                                      size_t* group, unsigned count, void* after, void* event) {
    if (watcher && watcher(queue, kernel, dimensions, group))
        return ((int (*)(void*, unsigned, void*, void*))(*queue)[105])(queue, count, after, event);
    return ((decltype(&clEnqueueNDRangeKernel))(*queue)[59])(
        queue, kernel, dimensions, offset, whole, group, count, after, event);
}
"""
_SIGNATURE = re.compile(
    r'extern\s*"C"\s*(?:\{\s*)?void\s+(\w+)\s*\(\s*(?:sycl::)?queue\s*&([^(){};]*)\)\s*(?:noexcept\s*)?\{'
)
_Watcher = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2, ctypes.c_uint, ctypes.POINTER(ctypes.c_size_t))

version, folders, files, identity, compile = icpx.version, icpx.folders, icpx.files, icpx.identity, icpx.compile


def load_sycl(source: str, defines: Mapping[str, Any] | None = None, flags: Sequence[str] = ()) -> Any:
    """Compile `source`, and return each `extern "C" void name(sycl::queue& q, ...)` as an attribute.

    The loader supplies the queue: PyTorch's current one for tensors on an Intel card, and otherwise the processor's,
    for which it waits. Pass a tensor (or None) for a pointer and a Python number for a scalar. `defines` become
    macros. `flags` go to icpx after the defaults. Builds are cached by content.
    """
    entries = dict(reversed(_SIGNATURE.findall(binding.without_comments(source))))
    if not entries:
        raise core.CompileError('error: the source defines no `extern "C" void name(sycl::queue& q, ...) {`')
    space = f"k{core.cache_key(source, core.macros(defines), list(flags))[:10]}"
    unit = core.macros(defines) + _enclosed(source, space) + "".join(f"#undef {name}\n" for name in defines or ())
    unit += _GUARD + "".join(_ENTRY.format(name=name, space=space) for name in entries)
    order = {"unit": unit, "flags": list(flags), "target": core.rehearsal[-1] if core.rehearsal else None}
    asks_device = bool(re.search(r"get_info|\breduction\s*[(<]", source))  # a reduction sizes kernels of its own
    return Library(*core.build("sycl", order, compile, identity), entries, asks_device)


def _enclosed(source: str, space: str) -> str:
    """The runtime knows kernels by name, and would run another library's. So each gets a namespace and C++ linkage."""
    source = re.sub(r'extern\s*"C"(?=\s*(?:\{\s*)?void\s+\w+\s*\(\s*(?:sycl::)?queue\b)', 'extern "C++"', source)
    lines = [
        f"}}\n#line {number}\n{line}\nnamespace {space} {{\n#line {number + 1}"
        if re.match(r"\s*#\s*include", line)
        else line
        for number, line in enumerate(source.split("\n"), 1)
    ]
    return "\n".join([f"namespace {space} {{", '#line 1 "kernel.cpp"', *lines, "}\n"])


class Library:
    def __init__(self, path: str, facts: dict[str, Any], entries: dict[str, str], asks_device: bool) -> None:
        import torch  # noqa: F401  on a card, the kernel must share its SYCL runtime

        self._spy, self._asks_device = _spy(), asks_device
        try:
            self._handle = ctypes.CDLL(path)
        except OSError as error:
            if "undefined symbol" in str(error):
                raise core.CompileError(f"error: {str(error).removeprefix(f'{path}: ')}") from None
            _report(_remedy(str(error)))
        self._handle.kernelfarm_start.restype = ctypes.c_char_p
        for name, parameters in entries.items():
            find = getattr(self._handle, f"kernelfarm_entry_{name}")
            find.restype = ctypes.c_void_p
            if address := find():
                core.kernels[name] = {"registers": None, "shared_bytes": None, "spills": None} | facts
                setattr(self, name, self._bind(name, address, [text.strip() for text in parameters.split(",")[1:]]))

    def __deepcopy__(self, memo: object) -> "Library":
        return self

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f'the SYCL source does not define `extern "C" void {name}(sycl::queue& q, ...) {{`')

    @functools.cached_property
    def _no_processor(self) -> str | None:
        icd.share_threads()
        failure = self._handle.kernelfarm_start()
        return failure and _remedy(failure[1:].decode(errors="replace"))

    def _bind(self, name: str, address: int, parameters: list[str]) -> Callable[..., None]:
        import torch

        types = [binding.c_type(text) for text in parameters]
        entry = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, *types)(address)
        convert = binding.converter(name, parameters)

        def call(*arguments: Any) -> None:
            if core.rehearsal:
                return self._rehearse(name, entry, convert, arguments)
            values = convert(arguments)
            places = {value.device for value in arguments if hasattr(value, "data_ptr")}
            place = next(iter(places), None)
            if len(places) > 1 or (place and place.type not in ("cpu", "xpu")):
                raise TypeError(f"{name} takes tensors on the processor or on one Intel card, not on {places}")
            if place and place.type == "xpu":
                _require_one_runtime()
                core.launches[name] += 1
                failure = entry(torch.xpu.current_stream(place).sycl_queue, *values)
            elif self._no_processor:
                _report(self._no_processor)
            elif self._spy and name not in core.launches:  # later calls are spared the cost
                failure = self._watched(name, entry, values)
            else:
                core.launches[name] += 1
                failure = entry(None, *values)
            if failure:
                text = f"{name}: {failure[1:].decode(errors='replace')}"
                raise core.CompileError(f"error: {text}") if failure.startswith(b"!") else RuntimeError(text)

        return call

    def _watched(self, name: str, entry: Any, values: list[Any]) -> Any:
        """Call it on the processor's queue, and check and count each kernel that it launches."""
        refusals: list[Exception] = []

        def watch(queue: int, kernel: int, dimensions: int, group: Any) -> int:
            api = icd.Api(queue)
            device = api.number("CommandQueue", queue, 0x1091)
            local_bytes = api.number("KernelWorkGroup", kernel, device, icd.KERNEL_LOCAL_BYTES)
            limits, where = icd.limits_of(api, device), api.text("Device", device, icd.DEVICE_NAME)
            limits, where = (core.limits, core.rehearsal[-1]) if core.rehearsal else (limits, where)
            try:
                icd.require_within(limits, where, name, math.prod(group[:dimensions] if group else ()), local_bytes)
            except core.CompileError as error:
                refusals.append(error)
                return 1
            core.launches[name] += 1
            core.kernels[name]["shared_bytes"] = max(core.kernels[name]["shared_bytes"] or 0, local_bytes)
            return int(bool(core.rehearsal))

        watcher = _Watcher(watch)
        self._spy.kernelfarm_watch(watcher)
        try:
            failure = entry(None, *values)
        finally:
            self._spy.kernelfarm_watch(None)
        if refusals:
            raise refusals[0]
        return failure

    def _rehearse(self, name: str, entry: Any, convert: Callable[..., list[Any]], arguments: Sequence[Any]) -> None:
        """The host code runs on blank memory, and its kernels are passed over. Its other failures prove nothing."""
        blanks = []

        def blank(tensor: Any) -> int:
            blanks.append(mmap.mmap(-1, max(tensor.untyped_storage().nbytes(), 1)))
            return ctypes.addressof(ctypes.c_char.from_buffer(blanks[-1]))

        values = convert(arguments, blank)
        # Code that asks for the device's limits would be told the processor's.
        if self._spy and not self._asks_device and not self._no_processor:
            self._watched(name, entry, values)
        core.launches[name] += name not in core.launches


@functools.cache
def _spy() -> Any:
    """None if SYCL has started already, since it is then too late to come between it and OpenCL."""
    if "libur_adapter_opencl" in Path("/proc/self/maps").read_text(errors="replace"):
        return None
    return ctypes.CDLL(core.build("sycl", {"spy": _SPY}, compile, identity)[0], mode=os.RTLD_GLOBAL)


@functools.cache
def _require_one_runtime() -> None:
    """A queue of one release means nothing to another's runtime, and the crash would be blamed on the kernel."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    if len(loaded := sorted(set(re.findall(r"/(libsycl\.so\.\d+)", maps)))) > 1:
        remedy = "use the icpx of the oneAPI release that PyTorch was built with"
        _report(f"{icpx.compiler()} and PyTorch have different SYCL runtimes ({', '.join(loaded)}); {remedy}")


def _report(fault: str) -> NoReturn:
    """Through the builder, so that a judge blames its machine and not the candidate."""
    core.build("sycl", {"fault": fault}, compile, identity)
    raise core.ToolchainError(fault)


def _remedy(cause: str) -> str:
    wanted = icpx.cxx_library()
    if wanted and os.path.realpath(wanted) not in Path("/proc/self/maps").read_text(errors="replace"):
        return f"SYCL needs a newer C++ library than PyTorch has loaded. Start Python with LD_PRELOAD={wanted}"
    return f"SYCL's runtime did not start; on a processor it needs intel-opencl-rt. {cause}"
