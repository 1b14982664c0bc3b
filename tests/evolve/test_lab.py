"""A lab in network namespaces: real agents over TLS, real kernels, and the accidents of a long night."""

import json
import signal
import subprocess
import time
from pathlib import Path

import pytest

from tests.command import COMMAND, count, json_lines, kernelfarm, query, wait_until
from tests.namespaces import Network
from tests.ray_cluster import Cluster

KERNELS = Path(__file__).parents[2] / "examples" / "kernels"
PORT = 7411


class Lab:
    """An agent for each language, on a host of that name, and a coordinator on the host "desk"."""

    def __init__(self, network, folder, languages, more=""):
        self.network, self.folder, self.languages, self.out = network, folder, languages, folder / "campaign"
        made = network["desk"].run([*COMMAND, "credentials", folder, "--host", *languages])
        assert made.returncode == 0, made.stderr
        entries = (f"- {{address: '{name}:{PORT}', token_file: token, tls_ca: ca.pem}}\n" for name in languages)
        (folder / "farm.yaml").write_text(f"agents:\n{''.join(entries)}{more}")
        self.agents = {name: self.start_agent(name) for name in languages}
        for name in languages:
            network[name].wait_for_port(PORT)

    def start_agent(self, name):
        flags = [f"--listen=0.0.0.0:{PORT}", "--token-file=token", "--device=cpu", f"--language={name}", "--threads=1"]
        flags += [f"--tls-cert=agent-{name}.pem", f"--tls-key=agent-{name}.key"]
        cache = {"KERNELFARM_CACHE": str(self.folder / "cache")}
        return self.network[name].start([*COMMAND, "agent", *flags], cwd=self.folder, env=cache)

    def start_run(self, *flags):
        starts = [f"--start={KERNELS}/scaled_softmax_{name}.py" for name in self.languages]
        command = [*COMMAND, "run", "example:scaled_softmax", "--set=rows=64", "--out", self.out, *starts]
        with (self.folder / "log").open("a") as log:
            self.run = self.network["desk"].start(
                [*command, "--json", *flags], cwd=self.folder, stdout=subprocess.PIPE, stderr=log
            )

        return self.run

    def wait(self, condition):
        wait_until(lambda: self.run.poll() is not None or condition(), 300)
        assert condition(), self.log

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def finish(self, run):
        output = run.communicate()[0]
        assert run.returncode == 0, self.log
        summary = json.loads(output)
        assert summary["outcomes"] == {"ok": summary["evaluations"]}, self.log
        assert set(summary["unjudged"]) <= {"pending", "skipped"}, self.log
        assert query(self.out, "SELECT count(*), count(DISTINCT source) FROM attempts") == [
            (summary["evaluations"],) * 2
        ]
        assert set(summary["results"][0]["elites"]) == set(self.languages), self.log
        return summary

    def wait_for_more(self, language):
        table = f"attempts WHERE language = '{language}'"
        before = count(self.out, table)
        self.wait(lambda: count(self.out, table) > before)


def installed(*languages):
    found = json_lines(kernelfarm("devices", "--json").stdout)[0]["toolchains"]
    if missing := [tool["language"] for tool in found if tool["language"] in languages and not tool["version"]]:
        pytest.skip(f"no toolchain for {', '.join(missing)}; `kernelfarm devices` says how to get it")
    return languages


@pytest.mark.slow
def test_a_campaign_over_tls_outlives_a_killed_agent_and_a_cut_link(tmp_path):
    languages = installed("cpp", "opencl")
    with Network("desk", *languages) as network:
        lab = Lab(network, tmp_path, languages, "lease: 6s\n")
        run = lab.start_run("--time=9m")
        lab.wait_for_more("opencl")
        network["cpp"].cut()
        network["opencl"].kill()
        lab.start_agent("opencl")
        lab.wait(lambda: f"agent cpp:{PORT} cannot be reached" in lab.log)
        network["cpp"].restore()
        for language in languages:
            lab.wait(lambda language=language: f"agent {language}:{PORT} is back" in lab.log)
            lab.wait_for_more(language)
        lab.wait(lambda: count(lab.out, "(SELECT DISTINCT language FROM elites)") == 2)
        run.send_signal(signal.SIGINT)
        lab.finish(run)
        assert network["desk"].strays() == 0


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_three_languages_and_a_ray_cluster_through_every_accident(tmp_path):
    languages = installed("cpp", "opencl", "sycl")
    with Network("desk", "node", *languages) as network:
        cluster = Cluster(network["desk"], network["node"])
        lab = Lab(network, tmp_path, languages, f"ray: '{cluster.address}'\n")
        run = lab.start_run("--budget=60")
        lab.wait(lambda: count(lab.out, "(SELECT DISTINCT language FROM elites)") == 3)
        assert any(line.startswith("ray::") for line in network["node"].processes().values())
        network["opencl"].cut()
        cut_at = time.monotonic()
        network["node"].kill()
        network["sycl"].kill()
        lab.start_agent("sycl")
        time.sleep(cut_at + 60 - time.monotonic())
        network["opencl"].restore()
        summary = lab.finish(run)
        assert (summary["evaluations"], summary["best"]["confirmed"]) == (60, True)
        assert all(f"agent {name}:{PORT} is back" in lab.log for name in ("opencl", "sycl")), lab.log
        print(lab.log, json.dumps(summary))
