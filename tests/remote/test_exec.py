import json
import os
import signal
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podctl.remote.ranges import format_workers, parse_workers
from tests.support.cli import is_alive, wait_for
from tests.support.openssh import make_key
from tests.support.relay import Relay

AWKWARD = ["a b", "it's", '"$HOME"', "$(touch x)", "a.b:c", "*", "", "back\\slash", "[bold]é;"]
# The child ignores SIGTERM, and both write their pids.
STUBBORN = "sh -c 'trap \"\" TERM; echo $$ > child; sleep 600' & echo $$ > shell; echo up; wait"


@pytest.fixture
def lab(podctl, hosts):
    podctl.variables["PODCTL_POD"] = "lab"
    servers = hosts.pod("lab", 3)
    for number, server in enumerate(servers):
        (server.home / "number").write_text(str(number))
    return servers


def results(podctl, *arguments, code=0, **options):
    result = podctl.attempt("exec", "--json", *arguments, **options)
    assert result.code == code, str(result)
    return json.loads(result.stdout)


def pids(servers):
    files = [server.home / name for server in servers for name in ("child", "shell")]
    wait_for(lambda: all(path.exists() and path.read_text() for path in files))
    return [int(path.read_text()) for path in files]


def test_one_argument_is_a_shell_line_and_each_stream_keeps_its_prefix(podctl, lab):
    result = podctl.attempt(
        "exec", "--", "printf 'a '; sleep 0.2; cat number; echo no >&2; [ $(cat number) != 1 ]"
    )

    assert sorted(result.stdout.splitlines()) == ["[0] a 0", "[1] a 1", "[2] a 2"]
    assert result.code == 1
    assert sorted(line for line in result.stderr.splitlines() if line[0] == "[") == [
        "[0] no",
        "[1] no",
        "[2] no",
    ]
    assert f"error: worker 1 ({lab[1].host}): exit status 1." in result.stderr


def test_several_arguments_arrive_as_typed(podctl, lab):
    (only,) = results(podctl, "--workers", "2", "--", "printf", "<%s>", *AWKWARD)
    assert only == {
        "worker": 2,
        "exit_code": 0,
        "error": None,
        "stdout": "".join(f"<{word}>" for word in AWKWARD),
        "stderr": "",
    }


def test_group_folds_equal_results_and_puts_the_odd_one_last(podctl, lab):
    result = podctl.attempt("exec", "--group", "--", "if [ $(cat number) = 1 ]; then exit 7; fi; echo same")
    assert result.stdout == "--- workers 0,2 ---\nsame\n--- worker 1, exit status 7, no output ---\n"


def test_input_is_copied_whole_to_all_though_one_never_reads_it(podctl, lab, tmp_path):
    content = os.urandom(6_000_000)
    (tmp_path / "input").write_bytes(content)
    line = "[ $(cat number) = 0 ] || { cat > got; touch ../done; }; until [ -e ../done ]; do sleep 0.1; done"
    with (tmp_path / "input").open("rb") as file:
        podctl("exec", "--", line, stdin=file)
    assert [(server.home / "got").read_bytes() == content for server in lab[1:]] == [True, True]


def test_input_that_never_ends_does_not_hold_up_the_command(podctl, lab):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        assert podctl("exec", "--workers", "0", "--", "head", "-n", "1", stdin=endless.stdout) == "[0] y\n"
        assert podctl("exec", "--workers", "0", "-n", "--", "wc", "-c", stdin=endless.stdout) == "[0] 0\n"


def test_output_stays_text_and_a_login_script_adds_nothing(podctl, hosts):
    hosts.pod(
        "lab", 1, options=["ForceCommand printf 'Welcome\\n{'; echo hi >&2; eval \"$SSH_ORIGINAL_COMMAND\""]
    )
    line = r"printf '\033]0;title\007 \377 [bold]x[/b] \303\251\r\nend'"

    result = podctl.attempt("exec", "--pod", "lab", "--", line)

    assert (result.stdout, result.stderr) == ("[0] \\x1b]0;title\\x07 \ufffd [bold]x[/b] é\n[0] end\n", "")
    assert results(podctl, "--", line)[0]["stdout"] == "\x1b]0;title\x07 \ufffd [bold]x[/b] é\r\nend"
    assert "syntax error" in results(podctl, "--", "if then", code=1)[0]["stderr"].lower()


def test_a_timeout_ends_the_command_and_its_children(podctl, lab):
    ended = results(podctl, "--timeout", "1", "--", STUBBORN, code=1)

    assert {(each["exit_code"], each["stdout"], each["error"]) for each in ended} == {
        (None, "up\n", "it timed out after 1 s.")
    }
    assert not any(map(is_alive, pids(lab)))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_ends_the_remote_commands(podctl, lab, how):
    process = podctl.spawn("exec", "--", STUBBORN)
    started = pids(lab)

    os.killpg(process.pid, how)

    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert not any(map(is_alive, started))


def test_a_closed_pipe_ends_the_remote_commands(podctl, lab):
    process = podctl.spawn("exec", "--", "echo $$ > child; echo $$ > shell; yes")
    started = pids(lab)
    process.stdout.close()

    assert "Traceback" not in process.stderr.read()
    assert process.wait() == 1
    assert not any(map(is_alive, started))


def test_dead_workers_delay_no_output_and_fail_the_exit_status(podctl, hosts, lab):
    lab[1].stop()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        hosts.add_pod("mixed", [f"127.0.0.1:{mute.getsockname()[1]}", *lab[:2]])
        process = podctl.spawn("exec", "--pod", "mixed", "--", "echo", "ready")

        assert process.stdout.readline() == "[1] ready\n"
        with mute.accept()[0] as visitor:
            with pytest.raises(BlockingIOError):
                visitor.recv(1, socket.MSG_DONTWAIT)  # podctl is still waiting for this one's SSH banner
            assert process.stderr.readline() == "[2] podctl: cannot connect: Connection refused.\n"
            errors = process.communicate()[1]

    assert process.returncode == 1
    assert "no SSH banner came within 8 s" in errors
    assert f"worker 2 ({lab[1].host}): cannot connect: Connection refused." in errors


@pytest.mark.parametrize("fault", [Relay.cut, Relay.freeze])
def test_a_command_whose_link_fails_ran_once_and_its_outcome_is_unknown(podctl, hosts, lab, fault):
    with Relay(lab[0].port) as relay:
        hosts.add_pod("cut", [relay.host, lab[1]])
        line = "echo x >> f; until [ -e ../go ]; do sleep 0.1; done; sleep $(($(cat number) * {seconds}))"
        seconds = 11 if fault is Relay.freeze else 0
        process = podctl.spawn("exec", "--pod", "cut", "--json", "--", line.format(seconds=seconds))
        wait_for((lab[0].home / "f").exists)
        fault(relay)
        (lab[0].home / "../go").touch()
        lost, quiet = json.loads(process.communicate()[0])

    assert (process.returncode, lost["exit_code"], (lab[0].home / "f").read_text()) == (1, None, "x\n")
    assert "the outcome is unknown" in lost["error"]
    assert quiet["error"] is None  # Silence from a command is no fault.


def test_a_server_that_dies_mid_command_is_told_from_a_command_that_is_killed(podctl, lab):
    line = "[ $(cat number) = 0 ] && kill -s KILL $$; touch up; sleep 600"
    process = podctl.spawn("exec", "--json", "--workers", "0-1", "--", line)
    wait_for((lab[1].home / "up").exists)
    lab[1].stop()

    assert [(each["exit_code"], each["error"]) for each in json.loads(process.communicate()[0])] == [
        (None, "the command was killed by a signal."),
        (None, "the connection was lost, so the outcome is unknown."),
    ]


def test_connecting_is_retried_while_the_server_throttles(podctl, hosts, lab):
    with Relay(lab[0].port, turn_away=4) as relay:
        hosts.add_pod("busy", [relay.host])
        assert podctl("exec", "--pod", "busy", "--", "echo x >> f; cat f") == "[0] x\n"


@pytest.mark.parametrize("way", ["ProxyJump {gate}", "ProxyCommand ssh -F {config} -W %h:%p ssh://{gate}"])
def test_sixteen_workers_behind_a_jump_host_that_throttles_all_answer(podctl, hosts, way):
    gate = hosts.server(None, options=["MaxStartups 3"])
    inner = hosts.server(None, addresses=[f"127.0.9.{n}" for n in range(1, 17)], options=["MaxStartups 99"])
    hosts.ssh_config.write_text(
        f"Host 127.0.9.*\n {way.format(gate=gate.host, config=hosts.ssh_config)}\n"
        f"Host *\n IdentityFile {hosts.key}\n StrictHostKeyChecking no\n UserKnownHostsFile /dev/null\n"
    )
    hosts.add_pod("far", [f"127.0.9.[1-16]:{inner.port}"])

    answers = results(podctl, "--pod", "far", "--", "echo $SSH_CONNECTION")

    assert [answer["stdout"].split()[2] for answer in answers] == inner.addresses
    logins = (gate.folder / "log").read_text().count("Accepted publickey")
    assert logins == (1 if way.startswith("ProxyJump") else 16)


def test_the_named_key_is_tried_before_a_full_agent_and_a_locked_one_is_found_in_it(podctl, hosts, tmp_path):
    hosts.pod("lab", 1, options=["MaxAuthTries 2"])
    variables = {"SSH_AUTH_SOCK": str(tmp_path / "agent")}
    agent = subprocess.Popen(["ssh-agent", "-D", "-a", tmp_path / "agent"], stdout=subprocess.PIPE)
    try:
        agent.stdout.readline()
        keys = [*(make_key(tmp_path / f"other-{n}") for n in range(3)), hosts.key]
        subprocess.run(["ssh-add", "-q", *keys], env=os.environ | variables, check=True)
        subprocess.run(
            ["ssh-keygen", "-q", "-p", "-N", "secret", "-f", hosts.key], check=True, capture_output=True
        )

        assert "ssh-add" in podctl.fails(1, "exec", "--pod", "lab", "--", "true")
        podctl("exec", "--", "true", **variables)
    finally:
        agent.kill()
        agent.communicate()


def test_a_local_pod_runs_and_ends_commands_alike(podctl):
    assert results(podctl, "--pod", "local", "--", sys.executable, "-c", "print(1)")[1]["stdout"] == "1\n"
    (ended,) = results(
        podctl, "--workers", "0", "--timeout", "0.5", "--", "sleep 600 & echo $!; wait", code=1
    )
    assert not is_alive(int(ended["stdout"]))


@given(st.sets(st.integers(0, 300), min_size=1))
def test_a_set_of_workers_reads_back_from_its_ranges(workers):
    assert parse_workers(format_workers(workers), 301) == sorted(workers)
