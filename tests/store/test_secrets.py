"""The password or token in a store's URL is never printed, and never sent to the cluster."""

import pickle
import threading
import traceback
from types import SimpleNamespace

import fsspec
import pytest
from click.testing import CliRunner
from fsspec.implementations.memory import MemoryFileSystem

import raycompile
from raycompile import settings
from raycompile.cli.cache import cache
from raycompile.cluster.sidecar.main import Sidecar
from raycompile.cluster.sidecar.store_access import StoreAccess
from raycompile.jobs.protocol import Submit
from raycompile.store.store import Store
from raycompile.system.redaction import redact

URLS = [
    "refusing://me:hunter2@host/store",
    "refusing://me:hunter2/hunter3@hunter4@host/store",
    "refusing://me:%68unter2@host/store",
    "refusing://host/store?region=eu&X-Amz-Signature=hunter2",
]


class Refusing(MemoryFileSystem):
    """A service whose errors quote the path, as it was given and decoded."""

    protocol = "refusing"

    def _open(self, path, *_, **__):
        raise PermissionError(f"{path} ({path.replace('%68', 'h').upper()})")

    cat_file = pipe_file = info = _open


fsspec.register_implementation("refusing", Refusing, clobber=True)


@pytest.mark.parametrize("url", URLS)
def test_no_message_has_them(url):
    chosen = settings.resolve({"store": url})
    spec, printed = chosen.store_spec(), []
    access = StoreAccess(printed.append)
    access.get(spec, [spec.name("graphs", "key")])  # What a compile warns of.
    printed += [access.info(spec, True)["error"], repr(chosen), repr(spec)]  # `status` and `doctor`.
    printed.append(CliRunner().invoke(cache, ["info", "--store", url]).output)
    for fail in (lambda: Store(url), lambda: raycompile.configure(record=url)):
        with pytest.raises(raycompile.RaycompileError) as caught:
            fail()
        printed.append("".join(traceback.format_exception(caught.value)))
    assert len(printed) == 7
    assert all("host/store" in message and "unter" not in message.lower() for message in printed), printed


def test_a_store_that_works_is_shown_without_them():
    output = CliRunner().invoke(cache, ["info", "--store", "memory://me:hunter2@host/store"]).output
    assert "Store: memory://me:***@host/store" in output


def test_only_secrets_are_hidden():
    assert redact("https://hunter2@host/a?region=eu&token=x") == "https://***@host/a?region=eu&token=***"
    assert redact("simplecache::ftp://me:hunter2@host/a") == "simplecache::ftp://me:***@host/a"
    for plain in ("abfs://container@account/store", "hdfs://head:8020/store", "/data/a:b@c"):
        assert redact(plain) == plain


def test_the_coordinator_is_not_sent_them(tiny_jobs):
    spec = settings.resolve({"store": "memory://me:hunter2@host/store"}).store_spec()
    request, sidecar = tiny_jobs.request(tiny_jobs.job(7)), Sidecar(SimpleNamespace(send=lambda _: None))
    threading.Thread(target=sidecar._look_up, daemon=True).start()
    sidecar._inbox.put(Submit(1, request.job, request.destination, request.priority, 60, 1, spec))
    sent = pickle.dumps(sidecar._outbox.get(timeout=30))
    assert (b"host/store" in sent, b"hunter2" in sent) == (True, False)
