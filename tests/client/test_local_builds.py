"""Builds on this machine share it, and its cache folders, with other ranks."""

import os
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock

import raycompile
from raycompile.client import cache_locks, registry
from raycompile.client.client import Client
from raycompile.jobs import archive
from raycompile.jobs.archive import Destination
from raycompile.jobs.protocol import ClusterSpec, Priority
from raycompile.system import machine
from tests.support.cluster import eventually, free_port
from tests.support.tiny_jobs import answer

GIB = 2**30


@pytest.fixture(autouse=True)
def host(tiny_jobs, tmp_path, monkeypatch):
    """A host with 16 cores, 64 GiB and no cluster. Returns a function that writes its other files."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    tiny_jobs.address = f"127.0.0.1:{free_port()}"
    monkeypatch.setattr(machine, "CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    groups = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n0::/job/step\n"
    write({"proc/meminfo": f"MemAvailable: {64 * 2**20} kB\n", "proc/self/cgroup": groups})
    return write


@pytest.mark.parametrize(
    ("env", "files", "cores", "gib"),
    [
        ({}, {"cgroup/cpu.max": "max 100000", "cgroup/cpu/cpu.cfs_quota_us": "-1"}, 16, 64),
        ({"LOCAL_WORLD_SIZE": "8"}, {}, 2, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),1"}, {}, 4, 16),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": "2"}, {}, 8, 32),
        ({"LOCAL_WORLD_SIZE": "2"}, {"cgroup/job/cpu.max": "300000 100000"}, 1.5, 32),
        ({}, {"cgroup/cpu/job/cpu.cfs_quota_us": "400", "cgroup/cpu/job/cpu.cfs_period_us": "100"}, 4, 64),
        ({}, {"cgroup/job/memory.max": str(4 * GIB), "cgroup/job/memory.stat": f"anon {GIB}\nfile 9"}, 16, 3),
        (
            {},
            {"cgroup/memory/memory.limit_in_bytes": str(GIB), "cgroup/memory/memory.stat": "total_rss 0"},
            16,
            1,
        ),
    ],
)
def test_a_ranks_share_of_the_host(host, monkeypatch, env, files, cores, gib):
    host(files)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert (machine.cores_per_rank(), machine.spare_bytes_per_rank()) == (cores, gib * GIB)


@pytest.mark.parametrize("allowed", [16, 4], ids=["shared", "their own"])
def test_slurm_tasks_have_their_part_of_the_steps_cores(host, monkeypatch, allowed):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed))
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "16")
    assert machine.cores_per_rank() == 4


@pytest.mark.parametrize(("ranks", "gib_a_build"), [(16, 0), (1, 40)], ids=["cores", "memory"])
def test_builds_take_turns_where_only_one_fits(tiny_jobs, monkeypatch, ranks, gib_a_build):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    tiny_jobs.toolchain = replace(tiny_jobs.toolchain, memory=gib_a_build * GIB)
    alone = f"mkdir {tiny_jobs.folder}/busy || exit 1; sleep 0.5; rmdir {tiny_jobs.folder}/busy"
    builds = [tiny_jobs.submit(number, alone, fallback=True, priority=Priority.NEEDED) for number in range(2)]
    assert list(map(answer, builds)) == [0, 1]
    assert len(tiny_jobs.runs()) == 2


def test_ranks_that_share_a_folder_build_once(tiny_jobs):
    request = tiny_jobs.request(tiny_jobs.job(1, tiny_jobs.at_gate), fallback=True)
    other_rank = Client(ClusterSpec(tiny_jobs.address))
    first = other_rank.submit(request)
    tiny_jobs.running(1)
    second = registry.client_for(ClusterSpec(tiny_jobs.address)).submit(request)
    assert answer(tiny_jobs.submit(2, fallback=True)) == 2
    tiny_jobs.open_gate()
    assert (answer(first), answer(second), len(tiny_jobs.runs(1))) == (1, 1, 1)
    assert (raycompile.stats().compiled_local, raycompile.stats().deduplicated) == (2, 1)
    other_rank.close(10)


def test_a_held_lock_takes_no_slot_and_is_waited_for_only_so_long(tiny_jobs, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "16")
    client, lock = (
        registry.client_for(ClusterSpec(tiny_jobs.address)),
        str(tiny_jobs.folder / "inductor.lock"),
    )
    requests = [tiny_jobs.request(tiny_jobs.job(number), fallback=True) for number in (1, 2)]
    with FileLock(lock):
        kept, dropped = (
            client.submit(replace(it, destination=replace(it.destination, inductor_lock=lock)))
            for it in requests
        )
        assert answer(tiny_jobs.submit(3, fallback=True)) == 3
        client.cancel([dropped])
        eventually(dropped.cancelled)
        assert [run.number for run in tiny_jobs.runs()] == [3]
        monkeypatch.setattr(cache_locks, "_WAIT_S", 0.0)
        assert answer(kept) == 1


def test_a_triton_entry_counts_as_built_only_with_all_its_files(tmp_path):
    destination = Destination(str(tmp_path / "entry"), triton_index="__grp__k.json")
    assert not archive.is_installed(destination)
    archive.install(archive.pack({"k.json": b"{}", "k.cubin": b""}), destination)
    assert archive.is_installed(destination)
    Path(destination.folder, "k.cubin").unlink()
    assert not archive.is_installed(destination)
