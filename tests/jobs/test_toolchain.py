import os
import pickle
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from raycompile.jobs import facts
from raycompile.jobs.facts import content_fact, native_flags
from raycompile.jobs.places import Places
from raycompile.jobs.toolchain import MismatchError, Toolchain
from raycompile.system import digests
from raycompile.system.processes import PACKAGE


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
    wanted = ((content_fact(str(tmp_path / "include")), "0123"),)
    with pytest.raises(MismatchError, match="include none"):
        Toolchain("cpp", wanted, (), Places.here()).locate()


def test_paths_in_known_places_move_with_them():
    asker, worker = (replace(Places.here(), torch=folder) for folder in ("/a/torch", "/b/torch"))
    assert worker.expand(asker.shorten("/a/torch/include")) == "/b/torch/include"
    assert asker.shorten("/a/torchvision") == "/a/torchvision"


def test_native_is_spelled_out():
    flags = native_flags(Places.here("g++").compiler)
    assert any(flag.startswith("-march=") for flag in flags)
    assert not any("native" in flag for flag in flags)


def key_of(fact, **places):
    """As a new process would work it out."""
    facts.forget()
    return Toolchain.describe("cpp", [fact], {}, replace(Places.here(), **places)).key()


def edit_keeping_size_and_time(file):
    before = file.stat()
    file.write_bytes(file.read_bytes().replace(b"1", b"2"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("fact", "file"),
    [
        ("torch build", "version.py"),
        ("torch build", "_inductor/runtime/triton_helpers.py"),
        ("torch build", "lib/libtorch_cpu.so"),
        ("torch headers", "include/ATen/native/Math.h"),
        ("triton build", "language/core.py"),
        ("triton build", "_C/libtriton.so"),
        (content_fact("@torch@/other"), "other/deep/header.h"),
    ],
)
def test_a_package_is_known_by_its_content_wherever_it_is(tmp_path, fact, file):
    (path := tmp_path / "here" / file).parent.mkdir(parents=True)
    path.write_text("x = 1")
    shutil.copytree(tmp_path / "here", tmp_path / "there")

    def key(folder):
        return key_of(fact, torch=str(tmp_path / folder), triton=str(tmp_path / folder))

    assert key("here") == key("there")
    edit_keeping_size_and_time(path)
    assert key("here") != key("there")


def test_a_large_folder_is_read_again_only_after_a_change(tmp_path, monkeypatch):
    (folder := tmp_path / "include").mkdir()
    (folder / "loop").symlink_to(folder)
    for number in range(1001):
        (folder / f"{number}.h").write_text("1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    first = digests.of_folder(str(folder))
    with monkeypatch.context() as patch:
        patch.setattr(digests, "of_file", None)
        assert digests.of_folder(str(folder)) == first
    edit_keeping_size_and_time(folder / "500.h")
    assert digests.of_folder(str(folder)) != first


def test_workers_that_start_together_take_a_slow_digest_once(tmp_path):
    (package := tmp_path / "package").mkdir()
    (library := package / "it.so").write_text("first")
    taken = []

    def slow():
        time.sleep(0.1)
        taken.append(library.read_text())
        return taken[-1]

    def digest(_=None):
        return digests.once_a_machine(tmp_path, str(package), (".so",), slow)

    with ThreadPoolExecutor(4) as workers:
        assert (list(workers.map(digest, range(4))), taken) == (["first"] * 4, ["first"])
    library.write_text("later")
    assert digest() == "later"


def test_a_folder_with_too_many_files_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "MAX_FILES", 2)
    for name in "abc":
        (tmp_path / name).touch()
    with pytest.raises(digests.TooManyFilesError, match="more than 2 files"):
        digests.of_folder(str(tmp_path))


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_libraries_of_one_size_are_told_apart(tmp_path, build_id):
    def digest(number):
        command = ["g++", "-shared", f"-Wl,--build-id={build_id}", "-xc++", "-", "-o", tmp_path / "it.so"]
        subprocess.run(command, input=f"int answer = {number};".encode(), check=True)
        return digests.of_file(str(tmp_path / "it.so"))

    assert digest(1) == digest(1) != digest(2)


@pytest.mark.parametrize("part", ["wrapper", "cc1plus"])
def test_compilers_that_print_one_version_are_told_apart(tmp_path, part):
    scripts = {"wrapper": f'exec g++ -B{tmp_path} -DFAST=1 "$@"', "cc1plus": "exit 1"}
    for name, line in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    compiler = str(tmp_path / "wrapper")
    before = [key_of(fact, compiler=compiler) for fact in ("compiler", "compiler build")]
    (tmp_path / part).write_text(
        f"#!/bin/sh\n{scripts[part].replace('=1', '=2').replace('exit 1', 'exit 2')}\n"
    )
    assert key_of("compiler", compiler=compiler) == before[0]
    assert key_of("compiler build", compiler=compiler) != before[1]


def test_a_worker_looks_again_at_files_that_have_changed(tmp_path):
    (header := tmp_path / "header.h").write_text("1")
    name, places = content_fact(str(header)), Places.here()
    facts.probe(name, places)
    header.write_text("2")
    asked = Toolchain("cpp", ((name, digests.short(digests.of_file(str(header)))),), (), places)
    assert asked.locate() == places


@pytest.mark.skipif(
    os.uname().machine != "x86_64" or not shutil.which("setarch"), reason="needs x86's setarch"
)
def test_a_machine_of_another_architecture_is_unfit():
    toolchain = Toolchain.describe("triton", ["torch", "triton"], {}, Places.here())
    script = "import pickle, sys; from raycompile.workers.process import Builder\n"
    script += "print(Builder(pickle.load(sys.stdin.buffer)).prepare())"
    said = subprocess.check_output(
        ["setarch", "i686", sys.executable, "-c", script], input=pickle.dumps(toolchain)
    )
    assert b"UNFIT" in said
    assert b"it has architecture i686, and the job needs x86_64" in said


def test_a_compiler_that_cannot_run_here_is_a_mismatch(tmp_path):
    (foreign := tmp_path / "foreign-g++").write_bytes(b"\x7fELF" + bytes(60))
    foreign.chmod(0o755)
    with pytest.raises(MismatchError, match="it has compiler none"):
        Toolchain("cpp", (("compiler", "12"),), (), Places.here(str(foreign))).locate()


def test_a_fix_to_how_kernels_are_built_changes_their_keys(monkeypatch):
    toolchain = Toolchain.describe("triton", [], {}, Places.here())
    before = toolchain.key("kernel")
    monkeypatch.setattr("raycompile.jobs.toolchain.BUILD_FIXES", ("alignment",))
    assert toolchain.key("kernel") != before


def test_whoever_changes_how_kernels_are_built_has_thought_of_stored_ones():
    """If the change can alter a binary, add a word to BUILD_FIXES. Then write the new digest here."""
    modules = ("cpp_build", "headers", "torch_stubs", "triton_build", "triton_program")
    sources = [(PACKAGE / "workers" / f"{it}.py").read_text() for it in modules]
    assert digests.short(sources) == "ef209b1a724dd8b8fc237dfb"
