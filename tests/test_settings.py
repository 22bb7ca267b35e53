import os

import pytest

import raycompile
from raycompile.settings import misspelt_variables, resolve


def test_options_beat_configure_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("RAYCOMPILE_MAX_WORKERS", "1")
    assert resolve().max_workers == 1
    raycompile.configure(max_workers=2)
    assert resolve().max_workers == 2
    assert resolve({"raycompile.max_workers": 3}).max_workers == 3
    raycompile.configure(max_workers=None)
    assert resolve().max_workers == 1


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("fallback", " Off ", False),
        ("fallback", "0", False),
        ("fallback", "", True),
        ("force", "True", True),
        ("address", " head:6379 ", "head:6379"),
        ("address", "ray://head:10001/", "ray://head:10001"),
        ("address", "LOCAL", "local"),
        ("compile_timeout_s", "inf", float("inf")),
        ("max_workers", "8.0", 8),
        ("on_timeout", "Raise", "raise"),
        ("store_mode", "Read-Only", "readonly"),
        ("store_mode", "1", "readwrite"),
        ("store_max_gb", "5 GB", 5),
        ("store", "./off", os.path.abspath("off")),
        ("progress", "no", False),
        ("record", " ~/runs ", os.path.expanduser("~/runs")),
        ("record", "False", ""),
    ],
)
def test_values_work_as_people_type_them(monkeypatch, name, typed, value):
    monkeypatch.setenv(f"RAYCOMPILE_{name.upper()}", typed)
    assert getattr(resolve(), name) == value


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("fallback", "maybe"),
        ("address", "head"),
        ("address", "http://head:8265"),
        ("compile_timeout_s", "0"),
        ("worker_wait_s", "nan"),
        ("max_workers", "1.5"),
        ("max_workers", "inf"),
        ("record", "s3://bucket/runs"),
        ("store", "Off"),
    ],
)
def test_a_bad_value_names_its_variable(monkeypatch, name, typed):
    monkeypatch.setenv(variable := f"RAYCOMPILE_{name.upper()}", typed)
    with pytest.raises(raycompile.SettingError, match=variable):
        resolve()


def test_a_misspelt_variable_is_found(monkeypatch):
    for name in ("RAYCOMPILE_ADRESS", "RAYCOMPILE_FORCE", "RAYCOMPILE_HEAD_SVC_SERVICE_HOST"):
        monkeypatch.setenv(name, "1")
    assert misspelt_variables() == [("RAYCOMPILE_ADRESS", "The nearest valid one is 'RAYCOMPILE_ADDRESS'.")]


def test_a_refused_call_changes_nothing():
    with pytest.raises(raycompile.SettingError, match=r"'adress'.*'address'"):
        raycompile.configure(max_workers=2, adress="auto")
    assert resolve().max_workers == 64
