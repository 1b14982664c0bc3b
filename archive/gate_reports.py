"""What the gates of a campaign have saved and missed, as they last stored it."""

import json
from dataclasses import dataclass

from sqlite_utils import Database

from device_agents.records import from_plain

GateKey = tuple[str, str, str, str]  # a task's id, a kind of device, a language and a lane


@dataclass(frozen=True)
class GateReport:
    """One gate. `turn_s` is the device time that a candidate's screen takes, and `skipped` those that still are."""

    forecasts: int = 0
    forecast_s: float = 0.0
    skipped: int = 0
    audited: int = 0
    audited_winners: int = 0
    turn_s: float = 0.0
    calibration_error: float | None = None
    calibrated_on: int = 0
    objections: tuple[str, ...] = ()
    standing_down: bool = False


@dataclass(frozen=True)
class SurrogateSummary:
    """All of a campaign's gates. `winners_lost` is an estimate, from the `audited`, and None until there are any.

    `calibration_error` is over the latest `calibrated_on` results. `objections` say which forecasters are not heeded,
    and why. `standing_down` counts the gates that skip nothing because of them.
    """

    forecasts: int = 0
    forecast_seconds: float = 0.0
    skipped: int = 0
    device_seconds_saved: float = 0.0
    audited: int = 0
    audited_winners: int = 0
    winners_lost: float | None = None
    calibration_error: float | None = None
    calibrated_on: int = 0
    standing_down: int = 0
    objections: tuple[str, ...] = ()


def read_reports(db: Database) -> dict[GateKey, GateReport]:
    rows = db.execute("SELECT task, device, language, lane, report FROM gates ORDER BY task, device, language, lane")
    return {(row[0], row[1], row[2], row[3]): from_plain(GateReport, json.loads(row[4])) for row in rows}


def add_up(reports: dict[GateKey, GateReport]) -> SurrogateSummary:
    gates = [reports[key] for key in sorted(reports)]
    names = ("forecasts", "skipped", "audited", "audited_winners", "calibrated_on", "standing_down")
    sums = {name: sum(getattr(gate, name) for gate in gates) for name in names}
    error = sum(gate.calibrated_on * (gate.calibration_error or 0.0) for gate in gates)
    return SurrogateSummary(
        **sums,
        forecast_seconds=sum(gate.forecast_s for gate in gates),
        device_seconds_saved=sum(gate.skipped * gate.turn_s for gate in gates),
        winners_lost=sums["skipped"] * sums["audited_winners"] / sums["audited"] if sums["audited"] else None,
        calibration_error=error / sums["calibrated_on"] if sums["calibrated_on"] else None,
        objections=tuple(dict.fromkeys(text for gate in gates for text in gate.objections)),
    )
