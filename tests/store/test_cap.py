"""The size cap belongs to the store, whatever each client has set."""

import os
import threading
from pathlib import Path

import pytest

from raycompile import settings
from raycompile.store.service import StoreService
from raycompile.store.store import Store
from tests.store.test_store import cache, name

ENTRY_GB = 1.1e-6  # A little more than one entry takes.


@pytest.fixture(autouse=True)
def _room_for_three_entries_by_default(monkeypatch):
    monkeypatch.setattr("raycompile.store.store.DEFAULT_CAP", 3300)


def entries_after_writing(location, count, **options):
    """As a client with these settings. Under caps this small, each write is followed by pruning."""
    spec, service = settings.resolve({"store": location, **options}).store_spec(), StoreService()
    for _ in range(count):
        service.put(spec, name(os.urandom(8)), os.urandom(1000), False)
        for thread in threading.enumerate():
            if thread.name.endswith("(_prune)"):
                thread.join()
    return len(list(Store(location).entries()))


def fill_without_a_cap(location, count):
    """The store is then as a release that recorded no cap left it."""
    for number in range(count):
        Store(location).put(name(number), os.urandom(1000), 2**62)


def test_no_client_prunes_below_the_cap_that_another_chose(location):
    assert entries_after_writing(location, 5, store_max_gb=7 * ENTRY_GB) == 5
    assert entries_after_writing(location, 1) == 6
    assert entries_after_writing(location, 2, store_max_gb=2 * ENTRY_GB) == 7
    assert entries_after_writing(location, 2, store_max_gb=8 * ENTRY_GB) == 8


@pytest.mark.parametrize("held", [0, 2])
def test_a_small_store_gets_the_default_until_someone_chooses(tmp_path, held):
    fill_without_a_cap(location := str(tmp_path), held)
    assert entries_after_writing(location, 5) == 3
    assert entries_after_writing(location, 1, store_max_gb=2 * ENTRY_GB) == 2


def test_a_store_that_is_past_the_default_and_has_no_cap_loses_nothing(location):
    fill_without_a_cap(location, 5)
    assert "Cap: not recorded yet" in cache("info", location).output
    assert entries_after_writing(location, 2) == 7
    assert "Removed 0" in cache("prune", location).output
    assert "Cap: none" in cache("info", location).output
    assert entries_after_writing(location, 1, store_max_gb=4 * ENTRY_GB) == 4


def test_nor_does_a_large_import_or_a_store_whose_cap_is_damaged(tmp_path):
    fill_without_a_cap(first := str(tmp_path / "first"), 5)
    cache("export", first, tmp_path / "store.tar")
    cache("import", second := str(tmp_path / "second"), tmp_path / "store.tar")
    Path(first, "CAP").write_text("1\0\0")
    assert [entries_after_writing(location, 1) for location in (first, second)] == [6, 6]


def test_the_command_lowers_the_cap_and_a_single_pruning_leaves_it(tmp_path):
    assert entries_after_writing(location := str(tmp_path), 6, store_max_gb=9 * ENTRY_GB) == 6
    assert cache("cap", location, "4.4e-6").output == "Cap: 4.4e-06 GB\n"
    assert "Removed 2" in cache("prune", location).output
    assert "Removed 3" in cache("prune", location, "--max-gb", ENTRY_GB).output
    assert entries_after_writing(location, 5) == 4
    assert [cache("cap", location, bad).exit_code for bad in ("0", "lots", "")] == [1, 1, 2]
    assert cache("cap", location, "inf").output == "Cap: none\n"
