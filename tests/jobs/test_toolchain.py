from dataclasses import replace

import pytest

from raycompile.jobs.toolchain import MismatchError, Places, Toolchain, native_flags, path_fact


def torch_at(folder, version):
    folder.mkdir()
    (folder / "version.py").write_text(f"__version__ = '{version}'\n")
    return replace(Places.here(), torch=str(folder))


def test_a_key_follows_versions_and_settings_but_not_install_paths(tmp_path):
    def key(name, version, **env):
        return Toolchain.describe("triton", ["torch"], env, torch_at(tmp_path / name, version)).key("kernel")

    assert key("a", "1.0") == key("b", "1.0")
    assert len({key("c", "1.0"), key("d", "1.1"), key("e", "1.0", TRITON_DEBUG="1")}) == 3


def test_a_worker_with_another_torch_uses_the_askers_if_it_can_see_it(tmp_path):
    places = torch_at(tmp_path / "torch", "1.0")
    assert Toolchain.describe("triton", ["torch"], {}, places).locate().torch == places.torch


def test_a_mismatch_names_both_versions():
    toolchain = Toolchain("cpp", (("torch", "1.0"),), (), replace(Places.here(), torch="/absent"))
    with pytest.raises(MismatchError, match=r"it has torch 2\.\d+.*, and the job needs 1\.0"):
        toolchain.locate()


def test_a_folder_that_only_the_asker_has_is_a_mismatch(tmp_path):
    facts = ((path_fact(str(tmp_path / "include")), "a folder of 3 files (0)"),)
    with pytest.raises(MismatchError, match="include none"):
        Toolchain("cpp", facts, (), Places.here()).locate()


def test_paths_in_known_places_move_with_them():
    asker, worker = (replace(Places.here(), torch=folder) for folder in ("/a/torch", "/b/torch"))
    assert worker.expand(asker.shorten("/a/torch/include")) == "/b/torch/include"
    assert asker.shorten("/a/torchvision") == "/a/torchvision"


def test_native_is_spelled_out():
    flags = native_flags(Places.here("g++").compiler)
    assert any(flag.startswith("-march=") for flag in flags)
    assert not any("native" in flag for flag in flags)
