"""How the services behind a store's URL differ."""

import time

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from raycompile.cluster.sidecar.store_access import StoreAccess
from raycompile.jobs.store_spec import StoreSpec
from raycompile.store import entry
from raycompile.store.files import ServiceError
from raycompile.store.service import StoreService
from raycompile.store.store import Store, path_of
from tests.store.test_store import NO_CAP, cache, name


@pytest.fixture
def boto(s3_url):
    import boto3

    return boto3.client("s3")


def buckets(boto):
    return {bucket["Name"] for bucket in boto.list_buckets()["Buckets"]}


@pytest.mark.parametrize("url", ["s3://bukcet", "s3://bukcet/store"])
def test_a_mistyped_bucket_is_named_and_not_created(boto, url):
    spec, troubles = StoreSpec(url, True, None), []
    access = StoreAccess(troubles.append)
    access.put(spec, name(0), b"value")
    access.finish(30)
    access.get(spec, [name(0)])
    troubles += [access.info(spec, False)["error"], cache("cap", url, 5).output]
    assert ["there is no bucket 'bukcet'" in trouble for trouble in troubles] == [True] * 4
    assert "bukcet" not in buckets(boto)


def test_a_bucket_that_is_deleted_is_not_created_again(boto):
    boto.create_bucket(Bucket="brief")
    store = Store("s3://brief/store")
    boto.delete_bucket(Bucket="brief")
    with pytest.raises(ServiceError, match="there is no bucket"):
        store.put(name(0), b"value", NO_CAP)
    assert "brief" not in buckets(boto)


@pytest.fixture
def forbid_listing(monkeypatch):
    """Returns a function after which S3 answers as AWS does to a user without ListBucket."""
    from moto.s3.exceptions import S3ClientError
    from moto.s3.models import S3Backend
    from moto.s3.responses import S3Response

    get = S3Backend.get_object

    class AccessDenied(S3ClientError):
        code = 403

    def refuse(*_, **__):
        raise AccessDenied("AccessDenied", "Access Denied")

    def forbid():
        monkeypatch.setattr(S3Backend, "get_object", lambda *args, **how: get(*args, **how) or refuse())
        monkeypatch.setattr(S3Response, "_bucket_response", refuse)

    return forbid


def test_a_missing_entry_is_a_miss_for_a_user_who_may_not_list(s3_url, forbid_listing):
    Store(s3_url).put(name(0), b"value", NO_CAP)
    forbid_listing()
    spec, troubles = StoreSpec(s3_url, False, None), []
    access = StoreAccess(troubles.append)
    assert [access.get(spec, [name(number)]) for number in (1, 0)] == [[None], [b"value"]]
    assert (troubles, access.info(spec, False).get("kinds")) == ([], {})

    access.get(StoreSpec(f"{s3_url}-closed", False, None), [name(0)])  # Not even FORMAT can be read.
    assert ["PermissionError" in trouble for trouble in troubles] == [True]


def test_a_listing_hides_no_later_entry(s3_url, boto):
    (store := Store(s3_url)).put(first := name(0), b"first", NO_CAP)
    assert len(list(store.entries())) == 1
    second = first._replace(key=first.key[:2] + "0" * 62)
    key = f"{s3_url.removeprefix('s3://bucket/')}/{path_of(second)}"
    boto.put_object(Bucket="bucket", Key=key, Body=entry.encode(second, b"second"))
    assert (store.get(second), len(list(store.entries()))) == (b"second", 2)


class LikeSftp(LocalFileSystem):
    """It has real folders, takes no options, and has one connection for all threads."""

    protocol = "likesftp"
    is_busy = False

    def __init__(self):
        super().__init__()

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("likesftp://")

    def cat_file(self, path):
        assert not self.is_busy
        self.is_busy = True
        time.sleep(0.01)
        self.is_busy = False
        return super().cat_file(path)


def test_a_service_like_sftp(tmp_path):
    fsspec.register_implementation("likesftp", LikeSftp, clobber=True)
    spec, service = StoreSpec(f"likesftp://{tmp_path}/new/store", True, NO_CAP), StoreService()
    service.put(spec, name(0), b"value", False)
    assert service.get(spec, [name(number) for number in range(8)]) == [b"value", *[None] * 7]
