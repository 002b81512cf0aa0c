"""sshd hands a command to the login shell as `SHELL -c LINE`, and so does `ForceCommand` here."""

import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from podctl.remote.commands.run import LoginFilter
from podctl.remote.ssh.quoting import command_line, print_marker
from tests.support.cli import write

SHELLS = ["sh", "bash", "zsh", "tcsh", "fish"]
WORDS = [
    "a!x",
    "!!",
    "two\nlines\n",
    "=x",
    "a==x",
    "%1",
    "\\",
    "\\\\'",
    "it's",
    "{a,b}",
    "~",
    "^a",
    "$x`y`",
    "é",
    "",
]


@pytest.mark.parametrize("shell", SHELLS)
@settings(max_examples=40)
@given(
    words=st.lists(st.text("ax1 \t\n\r'\"\\!=%$`~*?[]{}()<>|&;#^:,-é", max_size=6), min_size=1, max_size=6)
)
def test_any_words_pass_through_a_shell(shell, tmp_path_factory, words):
    line = command_line([shutil.which("printf"), r"%s\0", *words])
    variables = {"PATH": os.defpath, "HOME": str(tmp_path_factory.getbasetemp()), "LANG": "C.UTF-8"}
    printed = subprocess.check_output([shutil.which(shell), "-c", line], env=variables)
    assert printed.decode().split("\0")[:-1] == words


@pytest.mark.parametrize("shell", SHELLS)
def test_the_marker_names_the_login_shell_once_even_if_that_repeats_its_commands(shell, tmp_path):
    command = [shutil.which(shell), *([] if shell == "fish" else ["-vx"]), "-c", f"{print_marker('0a')}; cd"]
    variables = {"PATH": os.defpath, "HOME": str(tmp_path)}
    process = subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )
    output, errors = process.communicate()

    assert output == f"podctl-0a:{process.pid}\n"
    assert errors.count("podctl-0a:") == 1


@given(before=st.binary(), after=st.binary(), size=st.integers(1, 20))
def test_only_what_follows_the_marker_is_passed_on_however_it_is_cut(before, after, size):
    whole, login = before + b"podctl-0a:77\n" + after, LoginFilter("0a")
    passed = b"".join(login.feed(whole[start : start + size]) for start in range(0, len(whole), size))
    assert (passed, login.pid, login.withheld) == (after, b"77", b"")


def test_a_function_of_the_login_shell_still_takes_several_lines():
    line = command_line(["show", "a\nb"])
    assert subprocess.check_output(["bash", "-c", f'show() {{ echo "<$1>"; }}\n{line}']) == b"<a\nb>\n"


@pytest.mark.parametrize("shell", ["zsh", "tcsh", "fish"])
def test_commands_work_under_a_login_shell(podctl, hosts, tmp_path, shell):
    forced = f'ForceCommand exec {shutil.which(shell)} -c "$SSH_ORIGINAL_COMMAND"'
    (server,) = hosts.pod("lab", 1, options=[forced])
    podctl.variables["PODCTL_POD"] = "lab"
    show = [sys.executable, "-c", "import sys; print(sys.argv[1:])"]

    for words in (WORDS, [word for word in WORDS if "\n" not in word]):
        assert podctl("exec", "--", *show, *words) == f"[0] {words}\n"
    assert podctl.json("exec", "--json", "--", "true" if shell == "fish" else "exit 0")[0]["exit_code"] == 0
    assert "exit status 7" in podctl.fails(1, "exec", "--", "sh", "-c", "\nexit 7")
    assert "timed out after 0.3 s." in podctl.fails(1, "exec", "--timeout", 0.3, "--", "sleep", "600")
    assert f"[0] {WORDS}\n" in podctl("launch", "--", *show, *WORDS)
    podctl("push", write(tmp_path / "code", {"a!": "x"}), "=b!")
    assert (server.home / "=b!/a!").read_text() == "x"
