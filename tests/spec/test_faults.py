"""Which faults of a bucket or an API are waited out, judged on the errors that the real clients raise."""

import socket
import urllib.request

import gcsfs
import httpx2
import pytest
import requests
import tensorstore
from google.auth.exceptions import RefreshError

from tests.support.buckets import BUCKET, SOFT_DELETE, ZONAL, Buckets
from tests.support.web import as_json
from trainer.spec.errors import RequestError, TransientError, suggest
from trainer.spec.faults import is_transient
from trainer.spec.storage import store

OBJECT = f"/storage/v1/b/{BUCKET}/o/file?alt=media"
CUT_AFTER_BYTES = 3


@pytest.fixture(scope="module")
def server():
    with Buckets() as buckets, pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", buckets.url)
        patch.setattr(gcsfs.retry, "is_retriable", lambda _: False)  # Its own retries take half a minute.
        patch.setattr(store, "_RETRY_SECONDS", 0.01)
        buckets.put("file", b"some content")
        yield buckets


def read_with_gcsfs(url):
    files = gcsfs.GCSFileSystem(token="anon", endpoint_url=url, skip_instance_cache=True)
    files.cat_file(f"{BUCKET}/file", concurrency=1)


def read_with_tensorstore(url):
    retries = {"http_request_retries": {"max_retries": 1, "initial_delay": "1ms"}}
    spec = {"driver": "http", "base_url": f"{url}/storage/v1/b/{BUCKET}/o?alt=media", "context": retries}
    tensorstore.KvStore.open(spec).result().read("/file").result()


CLIENTS = {
    "store": lambda _: store.open_store(f"gs://{BUCKET}").read("file"),
    "gcsfs": read_with_gcsfs,
    "tensorstore": read_with_tensorstore,
    "requests": lambda url: requests.get(url + OBJECT).raise_for_status(),
    "httpx": lambda url: httpx2.get(url + OBJECT).raise_for_status(),
    "urllib": lambda url: urllib.request.urlopen(url + OBJECT).read(),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_each_clients_error_is_judged_by_what_the_server_did_however_it_is_wrapped(server, client):
    verdicts = {}
    for fault in (408, 429, 500, 502, 503, 504, CUT_AFTER_BYTES, 400, 401, 403):
        answer = as_json({"error": {"code": fault, "message": "No."}}, fault)
        given = fault if fault == CUT_AFTER_BYTES else answer
        server.fault = lambda _, given=given: given
        with pytest.raises(Exception) as caught:  # noqa: PT011 (each client has its own)
            CLIENTS[client](server.url)
        wrapped = Exception("Encountered error while reading array index")  # as Orbax does
        wrapped.__cause__ = caught.value
        verdicts[fault] = is_transient(wrapped)

    assert [fault for fault, passes in verdicts.items() if not passes] == [400, 401, 403]


def test_a_server_that_is_not_there_may_come_back_but_a_refused_login_does_not():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(requests.ConnectionError) as caught:
            requests.get(f"http://127.0.0.1:{unused.getsockname()[1]}")
    refusal = RequestError("No such thing.")
    refusal.__context__ = caught.value

    assert is_transient(caught.value)
    assert is_transient(ExceptionGroup("several", [TransientError("Later.")]))
    assert is_transient(RefreshError("internal_failure", retryable=True))
    assert not any(map(is_transient, [refusal, RefreshError("invalid_grant"), FileNotFoundError(), 404]))
    assert not is_transient(ValueError("DATA_LOSS: Error reading 503/weights/manifest.ocdbt"))


def test_a_zonal_bucket_is_described_as_one_and_a_write_to_it_is_refused_by_name(server, monkeypatch):
    server.fault = lambda _: None
    monkeypatch.setattr(server, "metadata", server.metadata | ZONAL | SOFT_DELETE)
    bucket = store.open_store(f"gs://{BUCKET}/runs")

    with pytest.raises(RequestError, match=r"zonal \(Rapid\) bucket") as caught:
        bucket.swap("claim", None, b"")
    monkeypatch.setattr(server, "may_get_bucket", True)

    assert "regional bucket" in caught.value.hint
    assert bucket.describe() == (["us-central2-b"], "zone", "RAPID", 7 * 86400)


def test_a_hint_that_lists_some_choices_counts_the_rest_and_looks_for_a_typo_among_all():
    runs = [*(f"run-{number:02}" for number in range(23)), "baseline"]

    assert suggest("x", runs, "runs", most=10).endswith("run-08, run-09 and 14 more.")
    assert suggest("basline", runs, "runs", most=10) == "Did you mean 'baseline'?"


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_files_of_any_size_go_to_a_store_and_come_back(server, tmp_path, monkeypatch, kind):
    server.fault = lambda _: None
    monkeypatch.setattr(store, "_UPLOAD_CHUNK_BYTES", 4 << 20)
    place = store.open_store(f"gs://{BUCKET}/copies" if kind == "bucket" else str(tmp_path / "copies"))
    files = {".empty": b"", "deep/large": bytes(range(251)) * 40_000}

    for name, content in files.items():
        (tmp_path / "sent").write_bytes(content)
        place.upload(name, tmp_path / "sent")
        place.download(name, tmp_path / "back" / name)

    assert place.sizes("") == {name: len(content) for name, content in files.items()}
    assert all((tmp_path / "back" / name).read_bytes() == content for name, content in files.items())
