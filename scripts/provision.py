"""What the tests need besides their environment, put under `.tools`. No service is installed or started.

bin/        OpenSSH, tmux and login shells, where the machine has none
newest/     the tests' environment again on Python 3.12, which gets a newer JAX than 3.11
peers/      transformers, PyTorch and lm-evaluation-harness, which the models are checked against
python-*/   a Python that the machine lacks, or has only as a slow build
pythons/    links to a Python 3.8 and a 3.12
tokens/     a smart card and a security key in software: SoftHSM, and OpenSSH's own sk-dummy
tpu/        podctl with its `tpu` extra, on Python 3.12; only for --tpu-compiler
wheels/     the locked wheels, which the tests serve as a package index on loopback
"""

import getpass
import hashlib
import os
import pwd
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from bootstrap import NEWEST_LOCKED_PYTHON, ROOT, TOOLS, run, sync, uv

_DEBIAN_PACKAGES = {
    "ssh": "openssh-client",
    "ssh-add": "openssh-client",
    "ssh-agent": "openssh-client",
    "ssh-keygen": "openssh-client",
    "sshd": "openssh-server",
    "tmux": "tmux",
    # Login shells that quote otherwise than sh does.
    "fish": "fish",
    "tcsh": "tcsh",
    "zsh": "zsh",
}
_CONDA_PACKAGES = ("openssh", "tmux", "fish", "tcsh", "zsh")
_PEERS = (
    "torch==2.13.0",
    "transformers==5.27.1",
    "lm-eval==0.4.13",
    "accelerate==1.16.0",
    "trl==1.21.0",
    "peft==0.22.0",
    "sentencepiece==0.2.3",
    "protobuf==7.37.1",
)
_SEARCH_PATH = os.pathsep.join([str(TOOLS / "bin"), os.environ.get("PATH", ""), "/usr/sbin"])


def provision(own_python: Path) -> None:
    _provide_programs()
    _provide_tokens()
    _prepare_for_sshd()
    _provide_python("3.8")
    newer = _provide_python("3.12")
    _provide_wheels(own_python, [own_python, newer])
    _provide_peers(own_python)


def provide_faster_python() -> str | None:
    """If this one lacks profile-guided optimization, as pyenv's does. Tests mostly import and trace."""
    is_optimized = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    if is_optimized or not shutil.which("micromamba") or sys.version_info[:2] > NEWEST_LOCKED_PYTHON:
        return None
    version = sysconfig.get_python_version()
    fetched = TOOLS / f"python-{version}/bin/python{version}"
    return str(fetched if fetched.exists() else _fetch_python(version))


def provide_newest_jax() -> Path:
    return sync(TOOLS / "newest", "--extra", "train", python=str(_provide_python("3.12")))


def provide_tpu_compiler() -> None:
    """Apart from .venv, where any JAX program would load libtpu, which then looks for a metadata server."""
    folder, python = TOOLS / "tpu", _provide_python("3.12")
    tools = sync(folder, "--inexact", "--no-default-groups", "--extra", "tpu", python=str(python))
    # Away from our project, whose `exclude-dependencies` would make uv skip it without a word.
    pinned = ("--directory", "/", "--require-hashes", "--no-deps", "-r", ROOT / "libtpu.txt")
    try:
        run(uv(), "pip", "install", "--quiet", *pinned, "--python", tools / "python")
    except SystemExit:
        shutil.rmtree(folder)  # so that its tests name what is missing
        sys.exit("error: libtpu, the TPU compiler, could not be installed, so none of its tests ran.")


def _provide_programs() -> None:
    missing = [name for name in _DEBIAN_PACKAGES if not shutil.which(name, path=_SEARCH_PATH)]
    if not missing:
        return
    print(f"Fetching {', '.join(missing)}", flush=True)
    prefix = TOOLS / "programs"
    if shutil.which("apt-get"):
        _unpack_debian_packages({_DEBIAN_PACKAGES[name] for name in missing}, prefix)
    elif shutil.which("micromamba"):
        run("micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", *_CONDA_PACKAGES)
    else:
        sys.exit(f"error: install {', '.join(missing)}: this machine has neither apt-get nor micromamba.")
    libraries = os.pathsep.join(map(str, [*prefix.glob("usr/lib/*-linux-*"), *prefix.glob("lib/*-linux-*")]))
    # Since OpenSSH 9.8, sshd starts helpers from a path that is fixed when it is built.
    helpers = {"SshdSessionPath": "sshd-session", "SshdAuthPath": "sshd-auth"}
    moved = [f"-o{option}={path}" for option, name in helpers.items() for path in prefix.rglob(name)]
    (TOOLS / "bin").mkdir(exist_ok=True)
    for name in missing:
        program = next(path for path in prefix.rglob(name) if path.parent.name in ("bin", "sbin"))
        command = shlex.join([str(program), *(moved if name == "sshd" else [])])
        wrapper = TOOLS / "bin" / name
        wrapper.write_text(f'#!/bin/sh\nLD_LIBRARY_PATH={shlex.quote(libraries)} exec {command} "$@"\n')
        wrapper.chmod(0o755)


def _provide_tokens() -> None:
    """conda-forge has neither, so without apt-get the tests that use them fail, and say what is missing."""
    if not (TOOLS / "tokens").exists() and shutil.which("apt-get"):
        print("Fetching SoftHSM and sk-dummy", flush=True)
        packages = {"softhsm2", "libsofthsm2", "openssh-tests"}
        _unpack_debian_packages(packages, TOOLS / "tokens", with_dependencies=False)


def _unpack_debian_packages(packages: set[str], prefix: Path, with_dependencies: bool = True) -> None:
    """With package lists of its own, so that it needs no root and changes nothing outside."""
    state = TOOLS / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (state / folder).mkdir(parents=True, exist_ok=True)
    options = [
        f"Dir::State::Lists={state}/lists",
        f"Dir::Cache={state}",
        f"APT::Sandbox::User={getpass.getuser()}",
    ]
    apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
    run(*apt, "update")
    if with_dependencies:
        simulation = [*apt, "--simulate", "--no-install-recommends", "install", *packages]
        packages = set(
            re.findall(r"^Inst (\S+)", subprocess.check_output(simulation, text=True), re.MULTILINE)
        )
    subprocess.run([*apt, "download", *packages], cwd=state, check=True)
    for package in state.glob("*.deb"):
        run("dpkg", "--extract", package, prefix)
    shutil.rmtree(state)


def _prepare_for_sshd() -> None:
    """Only when run by root does sshd insist on a user and a folder to drop its privileges to."""
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)
        if "sshd" not in {user.pw_name for user in pwd.getpwall()}:
            useradd = shutil.which("useradd", path=_SEARCH_PATH) or "useradd"
            run(useradd, "--system", "--home-dir", "/run/sshd", "--shell", "/usr/sbin/nologin", "sshd")


def _provide_python(version: str) -> Path:
    link = TOOLS / "pythons" / version
    if not link.exists():
        link.parent.mkdir(exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(_find_python(version) or _fetch_python(version))
    return link.resolve()


def _find_python(version: str) -> str | None:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    name = f"python{version}"
    for candidate in filter(None, [shutil.which(name), *pyenv.glob(f"versions/{version}.*/bin/{name}")]):
        answer = subprocess.run(
            [candidate, "-c", "import sys; print(sys.executable)"], capture_output=True, text=True
        )
        if answer.returncode == 0:
            return answer.stdout.strip()
    return None


def _fetch_python(version: str) -> Path:
    print(f"Fetching Python {version}", flush=True)
    prefix = TOOLS / f"python-{version}"
    if shutil.which("micromamba"):
        run("micromamba", "create", "-q", "-y", "-p", prefix, "-c", "conda-forge", f"python={version}")
    else:
        run(uv(), "python", "install", "--no-bin", "--install-dir", prefix, version)
    return next(prefix.rglob(f"bin/python{version}"))


def _provide_peers(python_with_pip: Path) -> None:
    """Apart from .venv, because transformers needs an older `tokenizers`."""
    folder = TOOLS / "peers"
    done = folder / "-".join(("complete", *_PEERS))
    if not done.exists():
        print("Fetching transformers and PyTorch", flush=True)
        run(python_with_pip, "-m", "venv", "--without-pip", folder)
        run(
            python_with_pip,
            "-m",
            "pip",
            "--python",
            folder / "bin/python",
            "install",
            "-qq",
            "--no-compile",
            *_PEERS,
        )
        done.touch()


def _provide_wheels(python_with_pip: Path, pythons: list[Path]) -> None:
    wheels = TOOLS / "wheels"
    wanted = (ROOT / "uv.lock").read_bytes() + str([python.resolve() for python in pythons]).encode()
    done = wheels / f"complete-{hashlib.sha256(wanted).hexdigest()[:12]}"
    if done.exists():
        return
    print("Fetching the wheels for the tests' package index", flush=True)
    shutil.rmtree(wheels, ignore_errors=True)
    wheels.mkdir()
    requirements = wheels / "requirements.txt"
    selection = ["--no-default-groups", "--group", "tools", "--no-emit-project"]
    selection += ["--extra", "eval", "--extra", "wandb"]
    run(uv(), "export", "--quiet", "--frozen", *selection, "--python", python_with_pip, "-o", requirements)
    for python in pythons:
        download = [
            "download",
            "-qq",
            "--no-deps",
            "--require-hashes",
            "-r",
            str(requirements),
            "-d",
            str(wheels),
        ]
        run(python_with_pip, "-m", "pip", "--python", python, *download)
    done.touch()
