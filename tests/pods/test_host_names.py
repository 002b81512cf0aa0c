import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.pods.host_names import Host, expand_hosts, parse_host
from podctl.remote.ranges import format_workers, parse_workers
from trainer.spec.errors import RequestError


def test_lists_and_ranges_expand_in_order():
    assert expand_hosts("a, me@c:2222,node[08-10],r[1,3]n[1-2],[::1]:22") == [
        *("a", "me@c:2222", "node08", "node09", "node10", "r1n1", "r1n2", "r3n1", "r3n2", "[::1]:22")
    ]
    assert parse_host("me@[::1]:2222") == Host("::1", "me", 2222)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_host_file_may_have_comments_blank_lines_and_crlf(tmp_path, encoding):
    (tmp_path / "hosts").write_bytes("a\r\n\r\n# rack [2\r\n  b  # spare\r\nc[1-2]".encode(encoding))
    assert expand_hosts(f"@{tmp_path}/hosts") == ["a", "b", "c1", "c2"]


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ("-oProxyCommand=x", "not a host"),
        ("a;b", "not a host"),
        ("a:70000", "not a host"),
        ("a,b,a", "listed twice"),
        ("n[3-1]", "not a rising range"),
        ("n[1-3", "not closed"),
        ("n[1-999999999]", "limit of 4096"),
        ("n[1-99][1-99][1-99][1-99]", "limit of 4096"),
        (" , ", "names no host"),
    ],
)
def test_a_bad_list_is_refused(hosts, expected):
    with pytest.raises(RequestError, match=expected):
        expand_hosts(hosts)


def test_a_bad_line_in_a_host_file_is_named(tmp_path):
    (tmp_path / "hosts").write_text("a\n\nb:port\n")
    with pytest.raises(RequestError, match="hosts:3: 'b:port'"):
        expand_hosts(f"@{tmp_path}/hosts")


@given(st.text("ab019-[],:@. $", max_size=14).filter(lambda text: not text.startswith("@")))
def test_no_list_yields_a_name_that_ssh_or_a_shell_would_act_on(text):
    try:
        hosts = [parse_host(host) for host in expand_hosts(text)]
    except RequestError:
        return
    assert all(host.name[0] != "-" and not set(host.name) & set(" $[],@") for host in hosts)


@given(st.sets(st.integers(0, 40), min_size=1))
def test_sets_of_workers_survive_being_written_as_ranges(workers):
    assert parse_workers(format_workers(workers), 41) == sorted(workers)
