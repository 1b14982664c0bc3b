"""Several hosts on one machine, joined by a bridge that has no way out. Needs util-linux and iproute2, but not root.

    with Network("lab", "desk") as network:  # skips the test where the system does not allow it
        lab, desk = network["lab"], network["desk"]
        server = lab.start([sys.executable, "-m", "http.server", "8000"])
        lab.wait_for_port(8000)
        fetch = [sys.executable, "-c", f"import socket; socket.create_connection(('{lab.address}', 8000), 1)"]
        assert desk.run(fetch).returncode == 0
        lab.cut()  # packets vanish, and no error comes back
        lab.restore()
        server.terminate()  # one process
        lab.kill()  # all of them; after `cut`, peers see what they would of a power cut

Each host has its own network, processes, host name, HOME and TMPDIR, and knows the others by name. All share the
machine's files. The test's own process is on none of them, so whatever talks to a host must be started on one.
Everything ends with the test's process, however that dies.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.command import wait_until

_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
_ELSEWHERE = ("XDG_", "RAY_", "KERNELFARM_CACHE")
_HOLD = ["sh", "-c", "echo; exec cat"]
_INIT = """
import os, signal, socket, subprocess, sys
name, folder = sys.argv[1:]
socket.sethostname(name)
for file in ("hosts", "resolv.conf"):
    if os.path.exists(f"/etc/{file}"):
        subprocess.run(["mount", "--no-mtab", "--bind", f"{folder}/{file}", f"/etc/{file}"], check=True)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that orphans leave no zombies
print(flush=True)
sys.stdin.read()
"""


class _Refused(Exception):
    """The system does not allow a step."""


def _tool(name):
    if path := shutil.which(name, path=_PATH):
        return path
    raise _Refused(f"{name} is missing (apt install iproute2 util-linux)")


def _enter(pid, *more):
    return [_tool("nsenter"), f"--target={pid}", "--preserve-credentials", "--user", "--net", *more]


def _hold(command):
    """Start a process that keeps namespaces alive until its input closes."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    holder = subprocess.Popen(command, **pipes, text=True, start_new_session=True, env={"PATH": _PATH})
    if not holder.stdout.readline():
        raise _Refused(holder.communicate()[1].strip())
    return holder


def _ip(holder, *lines):
    command = [*_enter(holder.pid), _tool("ip"), "-batch", "-"]
    done = subprocess.run(command, input="\n".join(lines) + "\n", capture_output=True, text=True, check=False)
    if done.returncode:
        raise _Refused(done.stderr.strip())


def _parents():
    """The parent of each live process."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, parent = (entry / "stat").read_text(errors="replace").rpartition(")")[2].split()[:2]
            if state != "Z":
                found[int(entry.name)] = int(parent)
    return found


def _children(pid):
    return [child for child, parent in _parents().items() if parent == pid]


class _Process(subprocess.Popen):
    """`pid` is nsenter's, which passes on the command's exit status but no signal. So signals go round it."""

    def send_signal(self, number):
        while self.poll() is None:
            for child in _children(self.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(child, number)
                if number in (signal.SIGCONT, signal.SIGKILL):
                    super().send_signal(signal.SIGCONT)  # nsenter stops when its child does
                return


class Host:
    """`environment` is what its commands start with, and may be changed."""

    def __init__(self, name, number, folder):
        self.name, self.address = name, f"192.0.2.{number}"  # a range that is reserved for examples
        self.home, self.tmp = folder / name / "home", folder / name / "tmp"
        self.home.mkdir(parents=True)
        self.tmp.mkdir()
        self.environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(_ELSEWHERE) and not key.lower().endswith("_proxy")
        }
        self.environment |= {"HOME": str(self.home), "TMPDIR": str(self.tmp), "PATH": _PATH}
        self.environment |= {"PYTHONPATH": str(Path(__file__).parents[1]), "RAY_USAGE_STATS_ENABLED": "0"}
        self._folder, self._port, self._mac = folder, f"port{number}", f"02:00:00:00:00:{number:02x}"
        self._hub = self._wire = self._init = None
        self._started = []

    def _plug_in(self, hub, others):
        self._hub, self._wire = hub, _hold([*_enter(hub.pid), _tool("unshare"), "--net", *_HOLD])
        pair = f"link add {self._port} type veth peer name eth0 address {self._mac} netns {self._wire.pid}"
        _ip(hub, pair, f"link set {self._port} master hub up")
        own = ["link set lo up", "link set eth0 addrgenmode none", f"address add {self.address}/24 dev eth0"]
        # With neighbours fixed, a cut link is not given away by a failure of ARP.
        fixed = [f"neighbour add {other.address} lladdr {other._mac} dev eth0 nud permanent" for other in others]
        _ip(self._wire, *own, "link set eth0 up", *fixed)
        self._boot()

    def _boot(self):
        unshare = [_tool("unshare"), "--pid", "--fork", "--kill-child", "--mount-proc", "--uts"]
        self._init = _hold([*_enter(self._wire.pid), *unshare, sys.executable, "-ISc", _INIT, self.name, self._folder])
        (self._first,) = _children(self._init.pid)

    def _halt(self):
        if self._init:
            os.kill(self._first, signal.SIGKILL)  # the kernel then kills the rest of its namespace
            for process in self._started:
                subprocess.Popen.send_signal(process, signal.SIGCONT)
                process.wait()
            self._init.communicate()
        self._init, self._started = None, []

    def start(self, command, *, env=None, cwd=None, **options):
        """A Popen, in text mode, whose folder is by default `home`. `env` adds to `environment`."""
        enter = _enter(self._first, "--pid", "--mount", "--uts", "--", "env", f"--chdir={cwd or self.home}")
        options = {"text": True, "stdin": subprocess.DEVNULL} | options
        process = _Process([*enter, *map(str, command)], env=self.environment | (env or {}), **options)
        self._started.append(process)
        return process

    def run(self, command, *, timeout=300, **options):
        """Run a command to its end, and return a CompletedProcess with its output."""
        process = self.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        output, errors = process.communicate(timeout=timeout)
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def cut(self):
        _ip(self._hub, f"link set {self._port} nomaster")

    def restore(self):
        _ip(self._hub, f"link set {self._port} master hub")

    def kill(self):
        """SIGKILL every process. The host keeps its address and files, and can start commands again."""
        self._halt()
        self._boot()

    def processes(self):
        """The command line of each live process on it, by the id that the test's own process knows it by."""
        found = {}
        for pid in _parents():
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/uts") == os.readlink(f"/proc/{self._first}/ns/uts"):
                    found[pid] = Path(f"/proc/{pid}/cmdline").read_text(errors="replace").replace("\0", " ").strip()
        ours = {self._first, self._init.pid, *(process.pid for process in self._started if process.poll() is None)}
        return {pid: line for pid, line in found.items() if pid not in ours}

    def listeners(self):
        """The address and port of each listening TCP socket."""
        done = subprocess.run(
            [*_enter(self._wire.pid), _tool("ss"), "-Hltn"], capture_output=True, text=True, check=True
        )
        places = (line.split()[3].rpartition(":") for line in done.stdout.splitlines())
        return {(address.strip("[]").removeprefix("::ffff:"), int(port)) for address, _, port in places}

    def wait_for_port(self, port, seconds=120):
        wait_until(lambda: any(port == each for _, each in self.listeners()), seconds)

    def strays(self):
        """How often it has tried to reach an IPv4 address beyond this network."""
        names, values = (line.split() for line in Path(f"/proc/{self._wire.pid}/net/snmp").read_text().split("\n")[:2])
        return int(values[names.index("OutNoRoutes")])


class Network:
    """A context manager that holds one `Host` for each name."""

    def __init__(self, *names):
        self._names, self._hosts, self._hub = names, {}, None

    def __getitem__(self, name):
        return self._hosts[name]

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="net", dir="/tmp"))  # short, since sockets' paths are limited
        hosts = [Host(name, number, self._folder) for number, name in enumerate(self._names, 1)]
        self._hosts = {host.name: host for host in hosts}
        names = "".join(f"{host.address} {host.name}\n" for host in hosts)
        (self._folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (self._folder / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        try:
            self._hub = _hold([_tool("unshare"), "--user", "--map-root-user", "--net", *_HOLD])
            _ip(self._hub, "link add hub type bridge", "link set hub up")
            for host in hosts:
                host._plug_in(self._hub, [other for other in hosts if other is not host])
        except BaseException as error:
            self.__exit__()
            if isinstance(error, _Refused):
                pytest.skip(f"no network namespaces here: {error}")
            raise
        return self

    def __exit__(self, *exception):
        for host in self._hosts.values():
            host._halt()
        for holder in (*(host._wire for host in self._hosts.values()), self._hub):
            if holder:
                holder.communicate()
        shutil.rmtree(self._folder, ignore_errors=True)


class SmallDisk:
    """A context manager: a tmpfs at `folder`, for the commands that begin with `enter`. Others reach it as `path`."""

    def __init__(self, folder, size_mb):
        self.folder, self._size_mb = folder, size_mb

    def __enter__(self):
        self.folder.mkdir()
        mount = f'mount --no-mtab -t tmpfs -o size={self._size_mb}m none "$0" && echo && exec cat'
        try:
            unshare = [_tool("unshare"), "--user", "--map-root-user", "--mount"]
            self._holder = _hold([*unshare, "sh", "-c", mount, self.folder])
            target = f"--target={self._holder.pid}"
            self.enter = [_tool("nsenter"), target, "--preserve-credentials", "--user", "--mount", f"--wd={Path.cwd()}"]
        except _Refused as error:
            pytest.skip(f"no tmpfs can be mounted here: {error}")
        self.path = Path(f"/proc/{self._holder.pid}/root{self.folder}")
        return self

    def __exit__(self, *exception):
        self._holder.communicate()

    @contextlib.contextmanager
    def full(self):
        with (self.path / "ballast").open("wb", buffering=0) as ballast, contextlib.suppress(OSError):
            while True:
                ballast.write(bytes(1 << 20))
        try:
            yield
        finally:
            (self.path / "ballast").unlink()
