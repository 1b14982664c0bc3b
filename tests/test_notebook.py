"""The example notebook, executed as it is shipped. A farm.yaml beside it names a replayed device."""

import dataclasses
import re
import threading
import time
from pathlib import Path

import nbclient
import nbformat
import pytest

import archive
from tests.replayed_device import ReplayedDevice, kernel, listing

ROOT = Path(__file__).parents[1]
TOUR = ROOT / "examples" / "tour.ipynb"
TUNABLE = f'PARAMS = {{"COST": 4, "OTHER": 0}}\nCHOICES = {{"COST": [0, 1, 2, 3, 4], "OTHER": {list(range(200))}}}'
PLOTS = ("grid", "progress", "roofline", "devices", "calibration", "comparison")


class RoofedDevice(ReplayedDevice):
    """It has a roofline. Its first jobs are slow enough to be worth forecasting, and the rest wait for `looked`."""

    looked: threading.Event

    def describe(self, task):
        return dataclasses.replace(super().describe(task), roofline_ms=4.0, bytes_moved=1 << 23)

    def evaluate(self, job):
        if len(self.jobs) < 20:
            time.sleep(0.4)
        else:
            self.looked.wait(60)
        measured = super().evaluate(job)
        return dataclasses.replace(measured, roofline_share=4.0 / measured.latency_ms)


def execute(folder, after_a_cell=None):
    """The outputs, by the id of their cell."""
    notebook = nbformat.read(TOUR, 4)
    notebook.cells.append(nbformat.v4.new_code_cell("import sys; 'torch' in sys.modules", id="torch"))
    resources = {"metadata": {"path": folder}}
    nbclient.NotebookClient(notebook, timeout=500, resources=resources, on_cell_executed=after_a_cell).execute()
    return {cell.id: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}


def check(outputs, folder):
    def page(id):
        (output,) = outputs[id]
        return output.data["text/html"]

    with archive.open(folder / "runs" / "tour") as campaign:
        summary, attempts, elites = campaign.summary(), campaign.attempts(), campaign.elites()
    printed = {id: "".join(each.get("text", "") for each in shown) for id, shown in outputs.items()}
    assert "No model is configured" in printed.pop("start")
    assert not any(printed.values())
    assert "is running" in page("live")
    assert 5 <= int(re.search(r">judged</th><td[^>]*>(\d+)", page("live"))[1]) < summary.evaluations <= 40
    assert summary.stopped in page("wait")
    assert all(summary.best.id in page(id) for id in ("wait", "lineage"))
    assert all(id in page("elites") for id in elites.id)
    assert attempts.id.iloc[-1] in page("attempts")
    assert summary.yields[0].operator in page("yields")
    assert "tokens_in" in page("llm-calls")
    assert "interrupted" in page("stop")
    figures = {id: outputs[id][-1].data["application/vnd.plotly.v1+json"] for id in PLOTS}
    assert [id for id, figure in figures.items() if not figure["data"]] == []
    assert elites.id[0] in str(figures["grid"]["data"])
    assert "tour-again" in str(figures["comparison"]["data"])
    assert outputs["torch"][0].data["text/plain"] == "False"
    assert (folder / "runs" / "tour" / "best.py").exists()


def test_the_tour_runs_on_a_replayed_device(tmp_path):
    device = RoofedDevice(tmp_path, seed=kernel(5, extra=TUNABLE), delay_s=0.02)
    device.looked = threading.Event()
    (tmp_path / "farm.yaml").write_text(listing(device))
    with device:
        outputs = execute(tmp_path, lambda cell, **_: cell.id == "live" and device.looked.set())
    check(outputs, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_tour_runs_on_this_machine(tmp_path):
    check(execute(tmp_path), tmp_path)


def test_the_tour_stores_no_output_and_shows_every_view_of_the_manual():
    cells = [cell for cell in nbformat.read(TOUR, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    views = set(re.findall(r"`(\w+)\(", (ROOT / "docs" / "notebooks.md").read_text())) & set(dir(archive.Archive))
    assert views >= {f"plot_{name}" for name in PLOTS}
    assert views <= set(re.findall(r"\.(\w+)\(", "".join(cell.source for cell in cells)))
