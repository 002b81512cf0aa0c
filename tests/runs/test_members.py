"""The coordinator's end of the links, over real sockets."""

import contextlib
import socket
from unittest import mock

import pytest

from podctl.remote.worker.coordination.link import Link
from podctl.remote.worker.coordination.members import Members
from tests.support.cli import wait_for

WORKERS = 64


@pytest.fixture
def pod():
    members = Members("127.0.0.1", WORKERS, "token", 1)
    with contextlib.ExitStack() as stack:
        address = (members.host, members.port)
        links = [Link(stack.enter_context(socket.create_connection(address))) for _ in range(WORKERS)]
        for worker, link in enumerate(links):
            link.send({"kind": "hello", "worker": worker, "token": "token", "attempt": 1})
        wait_for(lambda: list(members.receive()) and len(members.joined) == WORKERS, pause=0)
        yield members, links


def test_a_message_does_not_have_every_link_read(pod):
    members, links = pod
    with mock.patch.object(Link, "receive", autospec=True, side_effect=Link.receive) as receive:
        for worker, link in enumerate(links):
            link.send({"kind": "beat"})
            assert wait_for(lambda: list(members.receive()), pause=0) == [(worker, {"kind": "beat"})]
    assert receive.call_count < WORKERS**2 / 4


def test_a_link_that_says_nothing_is_still_pinged(pod):
    members, links = pod

    def hear_ping():
        assert not list(members.receive())
        with contextlib.suppress(BlockingIOError):
            return links[-1].socket.recv(100)

    assert wait_for(hear_ping, seconds=30, pause=0) == b'{"kind": "ping"}\n'
