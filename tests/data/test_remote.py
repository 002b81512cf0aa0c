"""Streaming from the Hub and from a bucket, through the real clients and loopback servers."""

import contextlib
import itertools
import json
import random
import time

import pytest

from tests.support.buckets import BUCKET, Buckets
from tests.support.corpus import documents
from tests.support.host import Host
from tests.support.hub import NAME, Hub
from tests.support.shards import SUFFIXES, encoded, tfds_files

TOKEN = "hf_notARealToken"
TEXTS = documents(90)


@pytest.fixture(scope="module")
def servers():
    with Hub(TOKEN) as hub, Buckets() as store:
        yield hub, store


@pytest.fixture
def hub(servers):
    yield servers[0]
    servers[0].fault = servers[0].downloads.fault = lambda request: None
    servers[0].token = TOKEN


@pytest.fixture
def store(servers):
    yield servers[1]
    servers[1].fault = lambda request: None


@pytest.fixture(scope="module")
def pod(servers, tmp_path_factory):
    variables = {"HF_ENDPOINT": servers[0].url, "HF_TOKEN": TOKEN, "STORAGE_EMULATOR_HOST": servers[1].url}
    with contextlib.ExitStack() as stack:
        hosts = (Host(tmp_path_factory.mktemp("host"), **variables) for _ in range(4))
        yield [stack.enter_context(contextlib.closing(host)) for host in hosts]


def publish(hub, suffix, files, **options):
    """Returns the source and the files' content by name."""
    contents = {
        f"en/train-{n:02}{suffix}": encoded(suffix, texts, **options) for n, texts in enumerate(files)
    }
    hub.commit({**contents, f"en/validation-0{suffix}": encoded(suffix, TEXTS[:5])})
    hub.bytes_served.clear()
    hub.resolver_calls.clear()
    return {"hf": NAME, "config": "en"}, contents


@pytest.mark.parametrize(
    ("suffix", "lanes"),
    [(".jsonl", 64), (".json.gz", 4), (".json.gz", 64), (".parquet", 4), (".parquet", 16)],
)
def test_four_hosts_fetch_sixteen_files_about_once(hub, pod, suffix, lanes):
    rng = random.Random(lanes)
    files = [documents(rng.randint(400, 900), seed) for seed in range(16)]
    source, contents = publish(hub, suffix, files, group=1000)
    texts, catalog = [], None
    for number, host in enumerate(pod):
        own = list(range(number * lanes // 4, (number + 1) * lanes // 4))
        answer = host.read(source, lanes=lanes, own=own, catalog=catalog)
        texts, catalog = texts + answer["texts"], answer["catalog"]

    assert sorted(texts) == sorted(itertools.chain(*files))
    assert 1 <= sum(hub.bytes_served[name] for name in contents) / sum(map(len, contents.values())) <= 1.2


@pytest.mark.parametrize("suffix", [".json.gz", ".parquet"])
def test_rate_limits_outages_and_cut_links_change_no_batch(hub, pod, suffix):
    source, _ = publish(hub, suffix, [documents(400, seed) for seed in range(2)], group=200)
    asked, faults = {}, []

    def fault(request):
        """Every request fails at first, those of the listing too, and no file ever arrives whole."""
        is_data = "Signature" in request.path
        times = asked.setdefault((request.command, request.path), [])
        times.append(time.monotonic())
        if is_data and len(times) == 1:
            faults.append(times)
            return 429, {"Retry-After": 1}, b"slow down"
        if len(times) == (2 if is_data else 1):
            return 503, {}, b"unavailable"
        return 700 if is_data else None

    hub.fault = hub.downloads.fault = fault
    troubled = pod[0].read(source, lanes=2)
    hub.fault = hub.downloads.fault = lambda request: None

    assert troubled["digests"] == pod[1].read(source, lanes=2, catalog=troubled["catalog"])["digests"]
    assert len(troubled["texts"]) == 800
    assert len(faults) == 2
    assert all(times[1] - times[0] >= 1 and len(times) > 4 for times in faults)


def test_a_mirror_that_ignores_ranges_gives_the_same_records(hub, pod):
    source, _ = publish(hub, ".parquet", [documents(4000)], group=1000)
    hub.downloads.fault = lambda request: request.headers.__delitem__("Range")
    assert pod[0].read(source)["texts"] == sorted(documents(4000))


def test_a_row_group_takes_one_request(hub, pod):
    rng = random.Random(0)
    source, _ = publish(hub, ".parquet", [[rng.randbytes(50).hex() for _ in range(5000)]], group=500)
    catalog = pod[0].read(source, steps=0)["catalog"]
    hub.downloads.requests.clear()

    assert len(pod[0].read(source, lanes=1, catalog=catalog)["texts"]) == 5000
    assert 10 <= len(hub.downloads.requests) <= 10 + 1  # and the footer
    assert hub.resolver_calls["en/train-00.parquet"] == 1


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_by_the_download_server_passes(hub, pod, status):
    source, _ = publish(hub, ".jsonl.zst", [TEXTS])
    faults = [(status, {}, b"AccessDenied")] * 2
    hub.downloads.fault = lambda request: faults.pop() if faults else None

    assert pod[0].read(source)["texts"] == sorted(TEXTS)
    assert not faults


def test_an_address_is_kept_until_it_expires(hub, pod):
    rng = random.Random(0)
    texts = [rng.randbytes(50).hex() for _ in range(5000)]
    source, _ = publish(hub, ".parquet", [texts], group=500)
    requests = itertools.count(1)
    hub.downloads.fault = lambda request: hub.downloads.signed.clear() if next(requests) == 7 else None

    assert pod[0].read(source, lanes=1)["texts"] == sorted(texts)
    assert hub.resolver_calls["en/train-00.parquet"] == 2


@pytest.mark.parametrize("suffix", [".jsonl.zst", ".csv.gz"])
def test_the_lanes_of_a_resume_catch_up_in_one_request(hub, pod, suffix):
    rng = random.Random(0)
    records = [{"text": f"record {n:90}", "noise": rng.randbytes(2000).hex()} for n in range(2000)]
    source, contents = publish(hub, suffix, [records])
    shape = {"lanes": 4, "shuffle_window": 16}
    unbroken = pod[0].read(source, **shape)
    resume = {"catalog": unbroken["catalog"], "positions": unbroken["positions"][-3], **shape}
    hub.resolver_calls.clear()
    starts, size = [], sum(map(len, contents.values()))
    hub.downloads.fault = lambda request: starts.append(int(request.headers["Range"][6:].partition("-")[0]))

    assert pod[1].read(source, **resume)["digests"] == unbroken["digests"][-2:]
    assert (hub.resolver_calls.total(), [start for start in starts if start < size / 2]) == (1, [0])

    hub.downloads.fault = lambda request: 700_000
    assert pod[2].read(source, **resume)["digests"] == unbroken["digests"][-2:]


def test_a_data_set_that_is_a_script_is_called_one(hub, pod):
    hub.commit({"corpus.py": b"raise SystemExit"})
    assert "demo/corpus is a loading script" in pod[0].read({"hf": NAME})["error"]


def test_a_lost_file_is_never_skipped_as_if_it_were_damaged(hub, pod):
    source, _ = publish(hub, ".jsonl.zst", [TEXTS])
    catalog = pod[0].read(source, steps=0)["catalog"]
    hub.token = "another"
    assert "the server answered 401" in pod[1].read(source | {"on_error": "skip"}, catalog=catalog)["error"]


def test_a_resume_stays_at_its_commit_and_data_files_choose_files(hub, pod):
    source, _ = publish(hub, ".csv", [TEXTS[:40], TEXTS[40:]])
    first, commit = pod[0].read(source), hub.head
    publish(hub, ".csv", [["new"], ["newer"]])

    assert pod[0].read(source, saved=first["catalog"])["texts"] == sorted(TEXTS)
    assert pod[0].read(source | {"revision": commit, "data_files": "en/*-01.csv"})["texts"] == sorted(
        TEXTS[40:]
    )
    assert pod[0].read({"hf": NAME, "data_files": ["en/train-00.csv"]})["texts"] == ["new"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"hf": "demo/gone"}, "HF_TOKEN"),
        ({"config": "no"}, "Available: ['en']"),
        ({"split": "valid"}, "Did you mean 'validation'?"),
        ({"revision": "v9"}, "no revision 'v9'"),
        ({"data_files": "de/*"}, "Check hf, config and data_files"),
        ({"text": "body"}, "the only field is text"),
    ],
)
def test_each_wrong_name_is_explained(hub, pod, change, expected):
    source, _ = publish(hub, ".parquet", [TEXTS])
    assert expected in pod[0].read(source | change)["error"]


def test_a_gated_data_set_asks_for_a_token(hub, pod):
    source, _ = publish(hub, ".parquet", [TEXTS])
    hub.token = "another"
    assert "private or gated" in pod[0].read(source)["error"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_streams_from_a_bucket(store, pod, suffix):
    for number in range(3):
        store.put(f"all{suffix}/{number}{suffix}", encoded(suffix, TEXTS[number::3]))
    assert pod[0].read({"files": f"gs://{BUCKET}/all{suffix}/*"})["texts"] == sorted(TEXTS)


def test_a_bucket_may_hold_tfds_and_files_as_people_save_them(store, pod):
    for name, content in tfds_files("tfrecord", {"train": [{"text": text} for text in TEXTS]}).items():
        store.put(f"tfds/{name}", content)
    store.put("saved/", b"")
    store.put("saved/a.JSONL", encoded(".jsonl", TEXTS[:30]).decode().encode("utf-16"))
    store.put("saved/b.txt", encoded(".txt", TEXTS[30:60]).replace(b"\n", b"\r"))
    store.put("saved/c.csv", encoded(".csv", TEXTS[60:]).decode().encode("utf-16"))

    for source in ({"tfds": f"gs://{BUCKET}/tfds/demo"}, {"files": f"gs://{BUCKET}/saved"}):
        assert pod[0].read(source, lanes=8)["texts"] == sorted(TEXTS)
    assert "No data file matches" in pod[0].read({"files": f"gs://{BUCKET}/none/*.txt"})["error"]


@pytest.mark.parametrize("suffix", [".jsonl", ".array_record"])
def test_a_bucket_that_falters_changes_no_batch(store, pod, suffix):
    store.put(f"flaky{suffix}/a{suffix}", encoded(suffix, TEXTS))
    source, faults = {"files": f"gs://{BUCKET}/flaky{suffix}/a{suffix}"}, [100, (503, {}, b"{}")]
    store.fault = lambda request: faults.pop() if faults and "alt=media" in request.path else None

    assert pod[0].read(source, lanes=1)["texts"] == sorted(TEXTS)
    assert not faults


@pytest.mark.slow
@pytest.mark.long
def test_a_read_that_stalls_for_longer_than_gcsfs_tries_passes(store, tmp_path):
    store.put("stalls/a.txt", encoded(".txt", TEXTS))
    stalls = [0.5] * 7
    store.fault = lambda request: time.sleep(stalls.pop()) if stalls and "alt=media" in request.path else None
    impatient = json.dumps({"requests_timeout": 0.2})
    variables = {"STORAGE_EMULATOR_HOST": store.url, "FSSPEC_GS": impatient, "FSSPEC_GCS": impatient}

    with contextlib.closing(Host(tmp_path, **variables)) as host:
        assert host.read({"files": f"gs://{BUCKET}/stalls/a.txt"}, lanes=1)["texts"] == sorted(TEXTS)
    assert not stalls


def test_an_object_rewritten_at_the_same_size_is_reported(store, pod):
    source = {"files": f"gs://{BUCKET}/edited/*.txt"}
    store.put("edited/a.txt", b"one\n")
    catalog = pod[0].read(source)["catalog"]
    store.put("edited/a.txt", b"two\n")

    assert "a.txt was edited" in pod[0].read(source, saved=catalog)["error"]
    assert "a.txt is not the same" in pod[0].read(source, catalog=catalog)["error"]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet", ".arrow", ".tfrecord"])
def test_a_resume_does_not_read_from_the_start(store, pod, suffix):
    rng = random.Random(0)
    content = encoded(suffix, [rng.randbytes(60).hex() for _ in range(6000)], group=300)
    store.put(f"long/a{suffix}", content)
    source, shape = {"files": f"gs://{BUCKET}/long/a{suffix}"}, {"lanes": 1, "shuffle_window": 64}
    unbroken = pod[0].read(source, **shape)
    store.bytes_served = 0

    resumed = pod[1].read(source, positions=unbroken["positions"][-9], **shape)

    assert resumed["digests"] == unbroken["digests"][-8:]
    assert 0 < store.bytes_served < 0.3 * len(content)
