"""Each way in is first shown to work with `ssh` itself, under the same configuration."""

import contextlib
import getpass
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization

from tests.support.cli import provisioned, wait_for, write
from tests.support.openssh import make_key

USER = getpass.getuser()


def keygen(*arguments, **options):
    subprocess.run(["ssh-keygen", "-q", *map(str, arguments)], check=True, capture_output=True, **options)


class Lab:
    """One worker that allows three tries. It takes the keys of `allow`, and certificates of `authority`."""

    def __init__(self, podctl, hosts, stack):
        self.podctl, self._hosts, self._stack, self.folder = podctl, hosts, stack, podctl.folder
        self.authority, self.key = make_key(self.folder / "authority"), make_key(self.folder / "key")
        podctl.variables |= {"PODCTL_POD": "lab", "HOME": str(self.folder)}

    def start(self, *options):
        authority = f"TrustedUserCAKeys {self.authority}.pub"
        self.server = self._hosts.server(sys.executable, options=[*options, "MaxAuthTries 3", authority])
        self.podctl("pod", "add", "lab", "--hosts", self.server.host, "--ssh-config", self._hosts.ssh_config)
        return self

    def allow(self, *keys):
        Path(f"{self._hosts.key}.pub").write_text("".join(Path(f"{key}.pub").read_text() for key in keys))

    def certify(self, key, *options):
        keygen("-s", self.authority, "-I", "test", "-n", USER, *options, f"{key}.pub")
        return Path(f"{key}-cert.pub")

    def agent(self, *keys):
        socket = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "my agent")
        process = self._stack.enter_context(
            subprocess.Popen(["ssh-agent", "-D", "-a", socket], stdout=subprocess.PIPE)
        )
        self._stack.callback(process.terminate)
        process.stdout.readline()  # The agent prints once it listens, and its socket exists before that.
        for key in keys:
            self.ssh_add(socket, key)
        return socket

    def ssh_add(self, socket, *arguments):
        variables = self.podctl.variables | {"SSH_AUTH_SOCK": str(socket)}
        subprocess.run(["ssh-add", "-q", *arguments], env=variables, check=True)

    def strangers(self):
        return [make_key(self.folder / f"stranger-{number}") for number in range(4)]

    def configure(self, *lines):
        """With no default key, since ssh would look for those in the real home."""
        ours = ["IdentityFile /no/key", "UserKnownHostsFile /dev/null", "StrictHostKeyChecking accept-new"]
        self._hosts.ssh_config.write_text("\n".join([*lines, *ours, ""]))

    def ssh(self, line="echo in"):
        command = ["ssh", "-F", self._hosts.ssh_config, f"ssh://{self.server.host}", line]
        quiet = {"stdin": subprocess.DEVNULL, "capture_output": True, "start_new_session": True}
        return subprocess.run(command, env=self.podctl.variables, text=True, **quiet)

    def assert_both_log_in(self, *lines):
        self.configure(*lines)
        assert (own := self.ssh()).stdout == "in\n", own.stderr
        assert self.podctl("exec", "--fresh", "--", "echo in") == "[0] in\n"

    def refusal_of_both(self, *lines):
        self.configure(*lines)
        assert self.ssh().returncode == 255
        return self.podctl.fails(1, "exec", "--fresh", "--", "echo in")

    def assert_a_pane_runs(self, tmux, line="echo in", expected="in\n"):
        self.podctl("attach", "lab", "--detach")
        tmux("send-keys", "-t", "=podctl-lab:", f"{line} > ~/typed", "Enter")
        typed = self.server.home / "typed"
        assert expected in wait_for(lambda: typed.exists() and typed.read_text(), seconds=30)


@pytest.fixture
def unstarted(podctl, hosts):
    with contextlib.ExitStack() as stack:
        yield Lab(podctl, hosts, stack)


@pytest.fixture
def lab(unstarted):
    unstarted.allow(unstarted.key)
    return unstarted.start()


def test_identity_agent_chooses_the_agent_in_each_spelling(lab, tmux):
    right, wrong = lab.agent(lab.key), lab.agent(*lab.strangers())
    lab.podctl.variables |= {"SSH_AUTH_SOCK": str(right), "MINE": str(right)}
    lab.assert_both_log_in()
    lab.assert_both_log_in("IdentityAgent SSH_AUTH_SOCK")
    assert "(tried no key file)" in lab.refusal_of_both("IdentityAgent none")
    assert "/gone could not be used (No such file" in lab.refusal_of_both("IdentityAgent /gone")

    lab.podctl.variables["SSH_AUTH_SOCK"] = str(wrong)
    for spelling in ("$MINE", "${MINE}", f'"{right}"'):
        lab.assert_both_log_in(f"IdentityAgent {spelling}")
    lab.assert_a_pane_runs(tmux)


def test_forward_agent_reaches_commands_and_panes(lab, tmux):
    own, other = lab.agent(lab.key), lab.agent(make_key(lab.folder / "other"))
    lab.podctl.variables["OTHER"] = str(other)
    listing = f"PATH={lab.podctl.variables['PATH']} ssh-add -L"

    def listed(option):
        lab.configure(f'IdentityAgent "{own}"', option)
        # The second goes over the kept connection.
        first, second = (lab.podctl.attempt("exec", "--", listing).stdout for _ in range(2))
        assert first.removeprefix("[0] ") == second.removeprefix("[0] ") == lab.ssh(listing).stdout
        return first.removeprefix("[0] ")

    assert listed("ForwardAgent yes") == (lab.folder / "key.pub").read_text()
    assert listed("ForwardAgent no") == ""
    assert listed("ForwardAgent $OTHER") == listed(f'ForwardAgent "{other}"') != ""
    lab.assert_a_pane_runs(tmux, listing, (lab.folder / "other.pub").read_text())


@pytest.mark.parametrize("named", ["its public half", "a missing private half", "a locked key alone"])
def test_identity_file_picks_one_key_of_a_full_agent(lab, tmux, named):
    lab.podctl.variables["SSH_AUTH_SOCK"] = str(lab.agent(*lab.strangers(), lab.key))
    if named == "a locked key alone":
        keygen("-p", "-N", "secret", "-f", lab.key)
        lab.key.with_suffix(".pub").unlink()
    else:
        lab.key.unlink()

    lab.assert_both_log_in(f"IdentityFile {lab.key}{'.pub' * (named == 'its public half')}")
    lab.assert_a_pane_runs(tmux)


def test_identities_only_withholds_the_agents_other_keys(lab):
    lab.podctl.variables["SSH_AUTH_SOCK"] = str(lab.agent(lab.key))
    named = f"IdentityFile {make_key(lab.folder / 'other')}"
    lab.assert_both_log_in(named)
    assert "those keys in the SSH agent" in lab.refusal_of_both(named, "IdentitiesOnly yes")


def test_a_keys_path_may_hold_any_token_or_variable(lab):
    lab.podctl.variables["KEYS"] = str(lab.folder)
    pattern = "${KEYS}/%C-%i-%k-%L-%l-%r-%%"
    asked = ["ssh", "-G", "-F", "/dev/null", "-S", pattern, f"ssh://{lab.server.host}"]
    options = subprocess.run(asked, env=lab.podctl.variables, capture_output=True, text=True).stdout
    lab.key.rename(dict(line.split(" ", 1) for line in options.splitlines())["controlpath"])

    lab.assert_both_log_in(f"IdentityFile {pattern}")


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_a_certificate_is_offered_from_wherever_it_is(lab, tmux, kind):
    keygen("-t", kind, *["-b", 2048] * (kind == "rsa"), "-N", "", "-f", key := lab.folder / "certified")
    certificate = lab.certify(key)
    lab.assert_both_log_in(f"IdentityFile {key}")

    only_certificate = lab.agent(key)
    lab.ssh_add(only_certificate, "-d", "-k", key)
    lab.assert_both_log_in(f'IdentityAgent "{only_certificate}"')

    named = f"CertificateFile {certificate.rename(lab.folder / 'elsewhere')}"
    lab.assert_both_log_in(f'IdentityAgent "{lab.agent(key)}"', named)
    lab.assert_both_log_in(f"IdentityFile {key}", named)
    lab.assert_a_pane_runs(tmux)


def test_an_expired_certificate_and_a_refusing_agent_leave_the_other_keys_their_turn(lab):
    lab.certify(lab.key, "-V", "20200101:20200102")
    lab.assert_both_log_in(f"IdentityFile {lab.key}")

    # Nobody is there to confirm the use of this one.
    lab.allow(lab.key, confirmed := make_key(lab.folder / "confirmed"))
    lab.ssh_add(agent := lab.agent(), "-c", confirmed)
    assert "the SSH agent would not sign" in lab.refusal_of_both(f'IdentityAgent "{agent}"')
    lab.ssh_add(agent, "-k", lab.key)
    lab.assert_both_log_in(f'IdentityAgent "{agent}"')


def test_keys_can_be_ruled_out_by_algorithm_and_size(lab, tmux):
    keygen("-t", "rsa", "-b", 2048, "-N", "", "-f", rsa := lab.folder / "rsa")
    lab.allow(rsa)
    keys = [f"IdentityFile {key}" for key in (*lab.strangers(), rsa)]
    assert "rules out a key of 2048 bits" in lab.refusal_of_both(keys[-1], "RequiredRSASize 3072")
    lab.refusal_of_both(*keys)

    lab.assert_both_log_in(*keys, "PubkeyAcceptedAlgorithms -ssh-ed25519")
    lab.assert_a_pane_runs(tmux)


def test_a_security_key_signs_through_its_provider(lab, tmux):
    provider = provisioned("tokens/usr/lib/openssh/regress/misc/sk-dummy/sk-dummy.so")
    keygen("-t", "ed25519-sk", "-w", provider, "-N", "", "-f", key := lab.folder / "touch")
    lab.allow(key)
    assert f"The security key {key} could not be used" in lab.refusal_of_both(
        f"IdentityFile {key}", "SecurityKeyProvider /gone"
    )

    lab.assert_both_log_in(f"IdentityFile {key}", f"SecurityKeyProvider {provider}")
    lab.assert_a_pane_runs(tmux)


def test_a_smart_card_asks_for_its_pin_once_and_leaves_no_agent(lab, tmux):
    provider = provisioned("tokens/usr/lib/softhsm/libsofthsm2.so")
    keygen("-t", "rsa", "-b", 2048, "-N", "", "-f", key := lab.folder / "card")
    lab.allow(key)
    as_pkcs8 = (serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    files = {
        "card": serialization.load_ssh_private_key(key.read_bytes(), None).private_bytes(*as_pkcs8),
        "softhsm.conf": f"directories.tokendir = {lab.folder}/tokens\n",
        "tokens/.keep": "",
        "askpass": f'#!/bin/sh\necho >> "{lab.folder}/asked"; echo "$PIN"\n',
    }
    (write(lab.folder, files) / "askpass").chmod(0o755)
    lab.podctl.variables |= {
        "SOFTHSM2_CONF": str(lab.folder / "softhsm.conf"),
        "SSH_ASKPASS": str(lab.folder / "askpass"),
        "SSH_ASKPASS_REQUIRE": "force",
        "PIN": "1234",
    }
    for action in (
        ["--init-token", "--free", "--so-pin", "0000"],
        ["--import", key, "--token", "a", "--id", "01"],
    ):
        tool = [
            provisioned("tokens/usr/bin/softhsm2-util"),
            "--module",
            provider,
            "--label",
            "a",
            "--pin",
            "1234",
        ]
        subprocess.run([*tool, *action], env=lab.podctl.variables, check=True, capture_output=True)
    key.unlink()

    lab.assert_both_log_in(f"PKCS11Provider {provider}")
    lab.assert_a_pane_runs(tmux)

    (lab.folder / "asked").unlink()
    second = lab._hosts.server(sys.executable)
    hosts = f"{lab.server.host},{second.host}"
    lab.podctl("pod", "add", "two", "--hosts", hosts, "--ssh-config", lab._hosts.ssh_config)
    refusal = lab.podctl.fails(1, "exec", "--pod", "two", "--", "true", PIN="4321")
    assert f"PKCS11Provider {provider} could not be used" in refusal
    assert (lab.folder / "asked").read_text() == "\n"
    wait_for(lambda: not any("ssh-agent" in line for line in lab.podctl.command_lines()), seconds=20)


def test_a_failure_names_the_options_that_podctl_does_not_follow(unstarted):
    lab = unstarted.start("PasswordAuthentication yes", "AuthenticationMethods publickey,password")
    lab.allow(lab.key)
    others = ["GSSAPIAuthentication yes", "ControlPath /no/master", "BindAddress 127.0.0.1"]

    said = lab.refusal_of_both(f"IdentityFile {lab.key}", *others)

    assert "accepted a key, and then asked for PasswordAuthentication" in said
    assert "does not follow `ControlPath /no/master`, `GSSAPIAuthentication yes` of your" in said
    keygen("-p", "-N", "secret", "-f", lab.key)
    assert f"{lab.key} has a passphrase" in lab.podctl.fails(1, "exec", "--", "true")
    lab.server.stop()
    assert "does not follow `BindAddress 127.0.0.1` of your" in lab.podctl.fails(1, "exec", "--", "true")
