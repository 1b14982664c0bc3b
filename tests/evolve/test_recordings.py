import gzip

import pytest

from device_agents.records import InputError
from evolve import recordings
from evolve.recordings import prior_for, read_recording
from mutators.space import Space

CLEAN = """\
tile,scale,order,status,time_ms
8,0.5,rows,ok,2.5
16,0.5,rows,ok,1.25
16,1,columns,compile_error,
32,1,rows,ok,4
"""
TIMES = {(8, 0.5, "rows"): 2.5, (16, 0.5, "rows"): 1.25, (16, 1, "columns"): None, (32, 1, "rows"): 4.0}
LINES = CLEAN.splitlines()


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "timings.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_recording(path)

    return read


def test_a_clean_file(read):
    recording = read(CLEAN)
    assert (recording.times_ms, recording.optimum_ms) == (TIMES, 1.25)
    assert recording.space.choices == {"tile": [8, 16, 32], "scale": [0.5, 1], "order": ["columns", "rows"]}
    assert recording.space.allows((16, 1, "columns")) and not recording.space.allows((8, 1, "rows"))


SAVED = {
    "gzip": gzip.compress(CLEAN.encode()),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "case": CLEAN.replace("status,time_ms", "STATUS,Time (ms)").replace("ok", "OK"),
    "spaces": CLEAN.replace(",", " , "),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "quotes": "\n".join('"' + line.replace(",", '","') + '"' for line in LINES),
    "title and empty rows": "Timings, March\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
    "last delimiter": CLEAN.replace("\n", ",\n"),
    "short failure": CLEAN.replace("error,", "error"),
    "failure with a time": CLEAN.replace("error,", "error,0.001"),
    "index column": "\n".join(f"{number or ''},{line}" for number, line in enumerate(LINES)),
    "whole floats": CLEAN.replace("16,", "16.0,"),
    "two files joined": CLEAN + CLEAN,
    "rows reversed": "\n".join([LINES[0], *reversed(LINES[1:])]),
    "no status": CLEAN.replace("status,", "").replace("ok,", "").replace("compile_error,", "NaN"),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(read, form):
    recording, clean = read(SAVED[form]), read(CLEAN)
    assert recording.times_ms == TIMES
    assert repr((recording.space.choices, recording.space.listed)) == repr((clean.space.choices, clean.space.listed))


def test_a_repeated_point_gets_its_median(read):
    assert read("a,time_ms\n1,9\n1,2\n1,\n1,3\n").times_ms == {(1,): 3.0}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("tile,latency\n8,1\n", "needs a header.*'tile,latency'"),
        (LINES[0], "no row with a time"),
        (CLEAN.replace("ok", "timeout"), "no row with a time"),
        ("status,time_ms\nok,1\n", "a column for each parameter"),
        (CLEAN.replace("scale", "tile"), 'line 1: the column "tile" appears 2 times'),
        (CLEAN.replace("1.25", "fast"), "line 3: time_ms is 'fast'"),
        (CLEAN.replace("1.25", "0"), "line 3: time_ms is 0; expected a positive"),
        (CLEAN.replace("1.25", "-1"), "line 3: time_ms is -1; expected a positive"),
        (CLEAN.replace("1.25", "1,25"), "line 3: expected 5 values.*found 6"),
        (CLEAN.replace("32,1,rows,ok,4", "32,1"), "line 5: expected 5 values.*found 2"),
        (CLEAN.replace("32,", ","), "line 5: tile has no value"),
        (CLEAN.replace("columns", "é").encode("latin-1"), "line 4: .*save it as UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged or incomplete gzip"),
        (b"PK\x03\x04\x14\x00\x00\x00", "binary file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, content, message):
    with pytest.raises(InputError, match=f"timings.csv.*{message}"):
        read(content)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match=r"prior .*absent\.csv does not exist"):
        read_recording(tmp_path / "absent.csv", "prior")
    with pytest.raises(InputError, match="is a folder"):
        read_recording(tmp_path)


@pytest.mark.parametrize(("limit", "size"), [("MAX_BYTES", len(CLEAN)), ("MAX_LINES", len(LINES))])
def test_limits_apply_after_unpacking(read, monkeypatch, limit, size):
    monkeypatch.setattr(recordings, limit, size)
    assert read(gzip.compress(CLEAN.encode())).times_ms == TIMES
    with pytest.raises(InputError, match="over the limit"):
        read(gzip.compress(f"{CLEAN}{LINES[1]}\n".encode()))


SPACE = Space({"TILE": [8, 16], "SHAPE": [(1, 2), (2, 2)]}, lambda point: True)


@pytest.mark.parametrize(
    ("content", "speeds"),
    [
        ('shape,tile,time_ms\n"[1, 2]",8,2\n"(2,2)",16,\n', {(8, (1, 2)): 0.5, (16, (2, 2)): None}),
        ('tile,shape,time_ms\n8,"(1, 2)",2\n64,"(1, 2)",1\n', {(8, (1, 2)): 0.5}),
        ('tile,shape,more,time_ms\n8,"(1, 2)",0,2\n8,"(1, 2)",1,4\n8,"(1, 2)",2,\n', {(8, (1, 2)): 0.5}),
        ("tile,time_ms\n16,4\n", {(16, (1, 2)): 0.25, (16, (2, 2)): 0.25}),
    ],
    ids=["other order and spelling", "other values", "a column more", "a column fewer"],
)
def test_a_prior_is_matched_by_name(read, content, speeds):
    assert prior_for(SPACE, read(content)) == speeds


@pytest.mark.parametrize(
    ("content", "message"),
    [("block,time_ms\n8,1\n", "shares no parameter.*block.*TILE"), ("tile,time_ms\n64,1\n", "no timed row whose TILE")],
)
def test_a_prior_of_another_kernel_is_refused(read, content, message):
    with pytest.raises(InputError, match=message):
        prior_for(SPACE, read(content))
