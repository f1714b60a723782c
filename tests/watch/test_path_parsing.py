import datetime

import pytest
from typer.testing import CliRunner

from ophtha_daemon.cli import app
from ophtha_daemon.core.settings import parse_settings, read_settings
from ophtha_daemon.models.errors import OphthaError
from ophtha_daemon.watch.path_parsing import PathFields, parse_frame_position, parse_path

DEFAULT, DATE = "{patient}/{date}/{eye}", datetime.date(2026, 1, 25)


@pytest.mark.parametrize(
    "date",
    [
        *("2026-01-25", "20260125", "2026_1_25", "2026.01.25", "2026/01/25", "2026-01-25_101530"),
        *("25.01.2026", "01-25-2026", "25 Jan 2026", "25-January-2026"),
    ],
)
def test_unambiguous_dates_are_parsed(date):
    assert parse_path(DEFAULT, f"007/{date}/OD/a/1.bmp") == PathFields("007", DATE, "R")


@pytest.mark.parametrize("date", ["03-04-2026", "03042026", "25.01.26", "2026-02-30", "2099-01-01", "visit1"])
def test_other_dates_do_not_match(date):
    assert parse_path(DEFAULT, f"007/{date}/OD/1.bmp") == PathFields()


@pytest.mark.parametrize(
    ("rest", "eye"),
    [
        *((f"{name}/1.bmp", "R") for name in ("od", "R", "Right", "right eye", "O.D.")),
        *((f"{name}/1.bmp", "L") for name in ("OS", "l", "LEFT", "LE")),
        *((rest, None) for rest in ("OU/1.bmp", "results/1.bmp", "1.bmp", "OD/1_OS.bmp", "OD/left/1.bmp")),
        ("OD/Smith_L_1_OD.bmp", "R"),
    ],
)
def test_eye_is_stated_only_without_contradiction(rest, eye):
    assert parse_path(DEFAULT, f"007/2026-01-25/{rest}") == PathFields("007", DATE, eye)


@pytest.mark.parametrize(
    ("pattern", "path", "expected"),
    [
        ("{patient}_{date}_{eye}_*", "A_7_20260125_OS_001.jpg", PathFields("A_7", DATE, "L")),
        ("{patient}_{date}_{eye}", "7_20260125_OS.jpg", PathFields("7", DATE, "L")),
        (
            "{patient} */{day}.{month}.{year}/{eye}",
            "7 de Vries/25.01.2026/R/1.png",
            PathFields("7", DATE, "R"),
        ),
        ("{modality}/{date}/{patient}/{eye}", "IVCM/20260125/7/R/1.png", PathFields("7", DATE, "R", "ivcm")),
        (
            "{patient}/{month}{day}{year}/{eye}",
            "7/01022026/R/1.png",
            PathFields("7", DATE.replace(day=2), "R"),
        ),
        (DEFAULT, "a\\b/20260125/R/1.png", PathFields()),
        (DEFAULT, f"{'7' * 65}/20260125/R/1.png", PathFields()),
    ],
)
def test_site_patterns(pattern, path, expected):
    assert parse_path(pattern, path) == expected


@pytest.mark.parametrize("name", ["f7 - Copy.bmp", "f7 - Copy (2).bmp", "Copy of f7.bmp", "F7.PNG"])
def test_copy_keeps_its_frame_position(name):
    assert parse_frame_position(f"a/{name}") == parse_frame_position("a/f7.bmp")


@pytest.mark.parametrize(
    ("entries", "expected"),
    [
        ([{"directory": "share"}], "absolute"),
        ([{"directory": "/a", "pattern": "{patient}/{eye}"}], "needs {patient}, and either"),
        ([{"directory": "/a", "pattern": "{patient}/{date}/{side}"}], "the placeholders are"),
        ([{"directory": "/a"}, {"directory": "/a/b"}], "within another"),
    ],
)
def test_bad_settings_are_named(entries, expected):
    with pytest.raises(OphthaError, match=expected):
        parse_settings({"watch": entries})


def test_init_stores_an_absolute_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = CliRunner().invoke(app, ["--home", "home", "init", "--watch", "share"], catch_exceptions=False)
    assert f"{tmp_path}/share/{DEFAULT}" in result.stdout
    assert read_settings(tmp_path / "home/ophtha.toml").watch[0].directory == str(tmp_path / "share")
