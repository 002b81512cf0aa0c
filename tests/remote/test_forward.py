import os
import re
import signal
import urllib.request

import psutil
import pytest

from tests.support.cli import wait_for
from tests.support.openssh import free_port
from tests.support.relay import Relay
from tests.support.web import WebServer

PAGE = os.urandom(3_000_000)


class Board(WebServer):
    def answer(self, request):
        return 200, {}, PAGE + request.body


def fetch(url):
    try:
        with urllib.request.urlopen(url, b"asked", timeout=30) as response:
            return response.read()
    except OSError:
        return None


@pytest.mark.parametrize("pod", ["lab", "local"])
def test_ports_lead_to_the_worker_from_loopback_only_and_outlast_a_lost_link(podctl, hosts, pod):
    first, second = hosts.server(None), hosts.server(None)
    with Board() as board, Relay(second.port) as relay:
        hosts.add_pod("lab", [first, relay.host])
        local, silent = free_port(), free_port()
        process = podctl.spawn(
            "forward", "--pod", pod, "--worker", "1", board.url.rpartition(":")[2], f"{local}:{silent}"
        )
        live, dead = (re.search(r"http://\S+", process.stdout.readline())[0] for _ in range(2))

        assert live != board.url
        assert fetch(live) == PAGE + b"asked"
        assert (dead, fetch(dead)) == (f"http://127.0.0.1:{local}", None)
        held = psutil.Process(process.pid).net_connections()
        assert {each.laddr.ip for each in held if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
        relay.cut()
        wait_for(lambda: fetch(live) == PAGE + b"asked")
        assert "Cannot listen on port" in podctl.fails(1, "forward", "--pod", pod, f"{local}:80")

    process.send_signal(signal.SIGINT)
    assert f"worker 1: nothing answers on its port {silent}." in process.communicate()[1]
    assert process.returncode == 0
