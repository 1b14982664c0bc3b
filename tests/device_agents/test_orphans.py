import subprocess
import sys
from pathlib import Path

ENDING = """
import subprocess
from device_agents.daemon import orphans
from device_agents.sandbox import linux

linux.adopt_orphans()
subprocess.run(["sh", "-c", "setsid sleep 60 >&- & echo $!; true >&- & echo $!"])
child = subprocess.Popen(["sleep", "60"], stdout=subprocess.DEVNULL)
print(child.pid)
orphans.end_all()
"""


def test_an_ending_agent_leaves_no_descendant_alive_or_unreaped():
    pids = subprocess.run([sys.executable, "-c", ENDING], stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert len(pids) == 3 and not any(Path("/proc", pid).exists() for pid in pids)
