"""Each vendor's file, against mock properties, mock tools and mock trees of /dev, /proc and /sys."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from device_agents.devices import BACKENDS, Backend, amd, card, intel, nvidia, tenants
from device_agents.devices.tenants import Tenant
from device_agents.inductor import wrapper
from device_agents.judge import instruments, presence
from device_agents.judge.opening import open_judges
from device_agents.judge.reference import Reference
from device_agents.records import InputError
from tests.device_agents.test_inductor_seed import CARD_WRAPPER
from tests.gpu import cases

UUID = "GPU-6f0a7c1e-0000-1111-2222-333344445555"
VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


@pytest.fixture(autouse=True)
def tree(tmp_path, monkeypatch):
    """Makes files under a new root. A value that starts with an arrow is a link."""
    monkeypatch.setattr(card, "ROOT", tmp_path)
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)

    def make(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(content[2:]) if content.startswith("->") else path.write_text(content)

    yield make
    amd._properties.cache_clear()
    intel._properties.cache_clear()


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=list(BACKENDS))
def test_a_back_end_is_complete(backend):
    wanted = {*Backend.__annotations__, *(name for name in vars(Backend) if not name.startswith("_"))}
    assert not wanted - set(vars(backend))
    assert presence.named(f" {backend.VENDOR.upper()} ") is presence.named(backend.NAME) is backend
    assert (backend.device_files(), backend.tenants("absent")) == ((), [])
    assert not backend.PROFILER.read("")


def test_the_agent_looks_for_cards_without_importing_torch():
    script = "import sys; from device_agents.judge import opening; opening.presence.preferred(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "device_agents.devices.intel" in modules and "torch" not in modules


@pytest.mark.parametrize(
    ("wanted", "words"),
    [("tpu", "unknown device"), ("AMD", 'no "rocm" device'), ("cpu:1", "it has cpu:0"), ("cuda:x", "card's number")],
)
def test_an_unknown_or_absent_device_is_refused(tmp_path, wanted, words):
    with pytest.raises(InputError, match=words):
        open_judges(tmp_path, ["cpu", wanted])


def test_torch_is_asked_how_many_cards_there_are():
    assert presence._ask_torch("cpu") == (1, "")


@pytest.mark.parametrize(
    ("backend", "given", "chosen"),
    [
        (nvidia, {}, "1"),
        (nvidia, {"CUDA_VISIBLE_DEVICES": "3, 0"}, "0"),
        (nvidia, {"CUDA_VISIBLE_DEVICES": f"GPU-1,{UUID}"}, UUID),
        (amd, {}, "1"),
        (amd, {"ROCR_VISIBLE_DEVICES": "4,5,6"}, "5"),
        (amd, {"CUDA_VISIBLE_DEVICES": "2,7"}, "7"),
        (
            amd,
            {"ROCR_VISIBLE_DEVICES": "4,5,GPU-ab", "HIP_VISIBLE_DEVICES": "0,2", "CUDA_VISIBLE_DEVICES": "1"},
            "GPU-ab",
        ),
        (intel, {}, "1"),
        (intel, {"ZE_AFFINITY_MASK": "0.0,2.1"}, "2.1"),
        (intel, {"ZE_AFFINITY_MASK": "10, 2,2"}, "10"),
    ],
)
def test_the_second_card_is_chosen_from_those_that_the_user_left_visible(monkeypatch, backend, given, chosen):
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    first, *others = backend.only(1).values()
    assert (first, set(others) <= {"0"}) == (chosen, True)


def test_each_vendor_gets_its_own_device_files(tree, tmp_path):
    tree(dict.fromkeys(["dev/nvidia0", "dev/nvidia-uvm", "dev/dri/card0", "dev/dri/renderD128"], ""))
    names = {b.NAME: [os.path.basename(path) for path in b.device_files()] for b in BACKENDS.values()}
    assert names == {"cuda": ["nvidia-uvm", "nvidia0"], "rocm": [], "xpu": ["renderD128"], "cpu": []}
    tree({"dev/kfd": ""})
    assert amd.device_files() == (f"{tmp_path}/dev/dri/renderD128", f"{tmp_path}/dev/kfd")


@pytest.mark.parametrize(
    "module", ["x86_64 Kernel Module  570.86.15  Thu Jan 23", "Open Kernel Module for x86_64  570.86.15  Release", None]
)
def test_an_nvidia_card_is_described(monkeypatch, tree, tmp_path, module):
    if module:
        tree({"proc/driver/nvidia/version": f"NVRM version: NVIDIA UNIX {module}\nGCC version:  gcc version 12.3.0 "})
    else:
        mock_smi(tmp_path, monkeypatch, "", f"GPU-another, 1.2\n{UUID}, 570.86.15")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91002)
    found = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30)
    vars(found).update(L2_cache_size=50 << 20, max_threads_per_multi_processor=2048, uuid=UUID[4:])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found)
    device, identity = nvidia.discover()
    assert (device.kind, device.backend, device.isa, identity) == ("H100, sm_90", "cuda", "sm_90", UUID)
    assert device.software == {"NVIDIA driver": "570.86.15", "cuDNN": "91002"}


def test_an_mi300_is_flushed_beyond_its_l2(monkeypatch, tree):
    found = SimpleNamespace(name="MI300X", gcnArchName="gfx942:sramecc+:xnack-", L2_cache_size=4 << 20, warp_size=64)
    vars(found).update(multi_processor_count=304, total_memory=1, pci_domain_id=0, pci_bus_id=0xC5, pci_device_id=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: found)
    device, identity = amd.discover()
    assert (device.backend, device.isa, identity) == ("rocm", "gfx942", "0000:c5:00")
    assert device.software == {"AMD driver": f"Linux {os.uname().release}"}
    tree({"sys/module/amdgpu/version": "6.12.12\n"})
    assert amd.discover()[0].software == {"AMD driver": "6.12.12"}
    flushed = []
    monkeypatch.setattr(card, "flush", lambda *arguments: flushed.append(arguments))
    monkeypatch.setattr(amd, "synchronize", lambda: None)
    amd.before_timing([])
    assert flushed == [("cuda", 256 << 20)]


def test_a_flush_covers_twice_the_cache():
    card.flush("cpu", 6 << 20)
    assert card._ballast("cpu", 6 << 20).nbytes == 12 << 20


@pytest.mark.parametrize(
    ("architecture", "isa"),
    [
        (0x30F000700, "pvc"),
        (0x30DC00800, "dg2"),
        (0x500400400, "bmg"),
        (0x312800400, "12.74.4"),
        (0x99 << 56, "generic"),
    ],
)
def test_an_intel_card_is_named_as_ocloc_names_it(monkeypatch, architecture, isa):
    found = SimpleNamespace(
        name="Arc", architecture=architecture, gpu_eu_count=160, sub_group_sizes=[16], has_fp64=True
    )
    vars(found).update(max_work_group_size=1024, has_subgroup_matrix_multiply_accumulate=True, gpu_subslice_count=20)
    vars(found).update(
        total_memory=1, driver_version="1.6.33578", device_id=0xE20B, uuid="86800be2-0000-0000-0300-000000000000"
    )
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda index: found)
    device, identity = intel.discover()
    assert (device.backend, device.isa, identity) == ("xpu", isa, "0000:03:00.0")
    assert device.software == {"Intel driver": "1.6.33578"}


def test_an_intel_uuid_without_an_address_stands_for_every_card_of_its_model(tree):
    for address, model in (("0000:29:00.0", "0x0bda"), ("0000:3a:00.0", "0x0bda"), ("0000:00:1f.0", "0x1b81")):
        tree({f"sys/bus/pci/devices/{address}/{k}": v for k, v in (("vendor", "0x8086\n"), ("device", model))})
    assert intel._addresses("12345678-0000-0000-9abc-000000000001", 0xBDA) == "0000:29:00.0 0000:3a:00.0"


def mock_smi(tmp_path, monkeypatch, processes, memory=""):
    script = tmp_path / "nvidia-smi"
    script.write_text(f"#!/bin/sh\ncase $1 in *apps*) echo '{processes}';; *) echo '{memory}';; esac")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))


def test_nvidias_processes_are_matched_by_uuid(tmp_path, monkeypatch):
    listed = f"GPU-other, 7, 100, python\n{UUID}, 8, 2048, /opt/a, b/python\n{UUID}, 9, [N/A], [Not Found]\nNo devices"
    mock_smi(tmp_path, monkeypatch, listed)
    assert nvidia.tenants(UUID) == [Tenant(8, "/opt/a, b/python", 2 << 30), Tenant(9)]


def test_in_a_container_a_hidden_process_shows_by_its_memory(tree, tmp_path, monkeypatch):
    mock_smi(tmp_path, monkeypatch, "", f"{UUID}, 30000\nGPU-desktop, 600")
    assert nvidia.tenants(UUID) == []
    tree({"proc/self/ns/pid": "->pid:[4026532999]"})
    assert (len(tenants.strangers(nvidia.tenants(UUID), {1}, 0)), nvidia.tenants("GPU-desktop")) == (1, [])


def test_amds_processes_are_those_with_memory_on_the_card_or_its_partitions(tree):
    nodes, processes = "sys/class/kfd/kfd/topology/nodes", "sys/class/kfd/kfd/proc"
    for node, (gpu_id, location) in enumerate([(0, 0), (111, 0xC500), (112, 0xC501), (222, 0x0500)]):
        tree(
            {
                f"{nodes}/{node}/gpu_id": f"{gpu_id}\n",
                f"{nodes}/{node}/properties": f"location_id {location}\ndomain 0\n",
            }
        )
    tree({f"{processes}/10/vram_111": f"{1 << 30}\n", f"{processes}/11/vram_112": f"{2 << 30}\n"})
    tree({f"{processes}/12/vram_111": "8192\n", f"{processes}/12/vram_222": f"{1 << 30}\n"})
    assert amd.tenants("0000:c5:00") == [Tenant(10, "", 1 << 30), Tenant(11, "", 2 << 30)]


def test_intels_processes_are_those_that_have_used_the_compute_engines(tree):
    usage = {
        20: "drm-pdev:\t0000:03:00.0\ndrm-cycles-ccs:\t77\n",
        21: "drm-pdev:\t0000:03:00.0\ndrm-engine-render:\t900 ns\ndrm-engine-compute:\t0 ns\n",
        22: "drm-pdev:\t0000:00:02.0\ndrm-engine-compute:\t5 ns\n",
    }
    for pid, facts in usage.items():
        tree({f"proc/{pid}/fd/3": "->/dev/dri/renderD128", f"proc/{pid}/fdinfo/3": facts})
    assert [tenant.pid for tenant in intel.tenants("0000:03:00.0")] == [20]
    clients = "sys/bus/pci/devices/0000:29:00.0/drm/card1/clients"
    for client, (pid, busy) in enumerate([("30", "12"), ("<31>", "12"), ("32", "0")]):
        tree({f"{clients}/{client}/{k}": v for k, v in (("pid", pid), ("name", "train"), ("busy/4", busy))})
    assert intel.tenants("0000:29:00.0") == [Tenant(30, "train")]


def test_neither_our_family_nor_a_desktop_is_a_stranger(tree):
    tree({"proc/self/ns/pid": "->pid:[4026531836]", "proc/5/comm": "gnome-remote-de\n", "proc/6/comm": "train\n"})
    desktop = [Tenant(3, "/usr/lib/xorg/Xorg"), Tenant(4, "/opt/chrome --type=gpu-process --x"), Tenant(5)]
    listed = [Tenant(1), *desktop, Tenant(6, "", 1 << 29)]
    assert tenants.strangers(listed, {1}, 3) == ["process 6 (train, 0.5 GiB)"]
    assert tenants.strangers(listed[1:], {1}, 3) == ["process 6 (train, 0.5 GiB)"]


def test_where_the_driver_counts_in_the_hosts_numbers_ours_are_subtracted(tree):
    tree({"proc/self/ns/pid": "->pid:[4026532999]"})
    listed = [Tenant(9001), Tenant(9002), Tenant(9003)]
    assert [len(tenants.strangers(listed, {1, 2}, holders)) for holders in (4, 3, 2)] == [0, 0, 1]
    assert tenants.strangers([Tenant(2), Tenant(7)], {1, 2}, 5) == ["process 7"]


REPORTS = {
    "cuda": (
        "==PROF== Connected to process 7 (/usr/bin/python)\n"
        '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"\n'
        '"0","k<1, 2>(float *)","gpu__time_duration.sum","ns","12,288"\n"0","k<1, 2>(float *)","lts__x.pct","%","n/a"\n'
        "==PROF== Disconnected from process 7\n",
        {"k<1, 2>(float *)": {"gpu__time_duration.sum [ns]": 12288}},
    ),
    "rocm": (
        '"Dispatch_Id","Kernel_Name","Counter_Name","Counter_Value","Start_Timestamp","End_Timestamp"\n'
        '1,"__amd_rocclr_copyBuffer","SQ_WAVES",4.0,1,2\n2,"k(a, b)","SQ_WAVES",1.0,10,90\n'
        '3,"k(a, b)","SQ_WAVES",1.6e+01,100,150\n3,"k(a, b)","OccupancyPercent",0.000000,100,150\n',
        {"k(a, b)": {"SQ_WAVES": 16, "Time [ns]": 50}},
    ),
    "xpu": (
        "\n=== Device #0 Metrics ===\n\nKernel,GlobalInstanceId,SubDeviceId,GpuTime[ns],Other[events],XVE_STALL[%]\n"
        '"k<a, b>[SIMD32 {4; 1; 1} {256; 1; 1}]",3,0,2400,7,61.5\n\n"zeCommandListAppendMemoryCopy(M2D)",4,0,1,1,1\n',
        {"k<a, b>[SIMD32 {4; 1; 1} {256; 1; 1}]": {"GpuTime[ns]": 2400, "XVE_STALL[%]": 61.5}},
    ),
    "cpu": (
        "# started on Monday\n\n0.41,msec,task-clock:u,412000,100.00,0.5,CPUs utilized\n"
        "<not supported>,,cycles:u,0,100.00,,\n",
        {"the whole call": {"task-clock:u [msec]": 0.41}},
    ),
}


@pytest.mark.parametrize("name", BACKENDS)
def test_a_profilers_report_is_read(name):
    report, counters = REPORTS[name]
    assert BACKENDS[name].PROFILER.read(report) == counters


def test_what_a_worker_says_of_its_kernels_is_cut_down():
    hostile = [{"name": "a\x1b\n" + "b" * 999, "registers": "many", "spills": float("nan"), "shared_bytes": 8, "x": 1}]
    (kernel,) = instruments.resource_use([*hostile, *hostile, 7, None])
    assert kernel == {"name": "a" + "b" * 117, "registers": None, "shared_bytes": 8, "spills": None, "occupancy": None}
    assert len(instruments.resource_use([{"name": n} for n in range(999)])) == 32
    assert instruments.resource_use("text") == []


def test_a_variant_that_would_trip_a_cards_assertion_is_stopped_on_the_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "task", None)
    reference = Reference(cases.ASSERTING_TASK.source, "cpu:0", "secret", 0)  # a device that is not called "cpu"
    run, lowest = reference.run, []
    monkeypatch.setattr(reference, "run", lambda xs, weights: lowest.append(float(xs[0].min())) or run(xs, weights))
    assert reference.case("own", "first", "first")
    reference.case("signed", "first", "first")
    assert min(lowest) >= 0


def test_inductors_wrapper_for_an_intel_card_becomes_the_same_seed():
    """ROCm's wrapper is CUDA's, and Inductor writes Intel's with one word changed."""
    for_cuda, for_xpu = (wrapper.convert(CARD_WRAPPER.replace("cuda", name), ["x"], 1, {}) for name in ("cuda", "xpu"))
    assert "torch.xpu.device_of(x)" in for_xpu.code
    assert (for_xpu.code, for_xpu.imports) == (for_cuda.code.replace("cuda", "xpu"), for_cuda.imports)


WATCH_A_LAUNCH = """
from device_agents import triton_offline
from device_agents.judge import taskfile, triton_launches
from tests.gpu import cases
import torch
triton_offline.compile_only("gfx942")
model = taskfile.run_file("candidate", cases.triton()).ModelNew()
with triton_launches.recorded() as first:
    model(torch.ones(2, cases.COLUMNS))
with triton_launches.recorded() as second:
    pass
print([(launch["name"], launch["registers"] > 0) for launch in first], second)
"""


def test_a_launch_is_seen_on_tritons_own_path_to_a_card(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"PYTHONPATH": str(cases.EXAMPLES.parent), "TRITON_HOME": str(tmp_path)}
    command = [sys.executable, "-c", WATCH_A_LAUNCH]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.stdout == "[('scaled', True)] []\n", done.stderr
