"""The locked wheels as a package index (PEP 503), and a real Python 3.12 as a mirror of uv's downloads."""

import functools
import io
import json
import platform
import re
import subprocess
import tarfile
from pathlib import Path
from urllib.parse import quote, unquote

from tests.support.cli import provisioned
from tests.support.web import WebServer

# uv swaps this prefix for the mirror. It is never contacted.
_RELEASES = "https://github.com/astral-sh/python-build-standalone/releases/download"


def _canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


@functools.cache
def _python_facts():
    program = (
        "import json, sys, sysconfig; print(json.dumps([sys.version_info[:3], sysconfig.get_path('stdlib')]))"
    )
    version, stdlib = json.loads(subprocess.check_output([provisioned("pythons/3.12"), "-c", program]))
    return version, Path(stdlib)


@functools.cache
def _python_archive():
    python, stdlib = provisioned("pythons/3.12").resolve(), _python_facts()[1]
    left_out = {"site-packages", "test", "__pycache__", "idlelib"}

    def keep(member):
        name = Path(member.name).name
        return None if name in left_out or name.startswith("config-") else member

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz", compresslevel=1, dereference=True) as archive:
        archive.add(python, "python/bin/python3.12")
        archive.add(stdlib, "python/lib/python3.12", filter=keep)
        for library in stdlib.parent.glob("lib*.so*") if stdlib.parent != Path("/usr/lib") else ():
            archive.add(library, f"python/lib/{library.name}")
    return buffer.getvalue()


class PackageIndex(WebServer):
    def __init__(self):
        super().__init__()
        self._wheels = {path.name: path for path in provisioned("wheels").glob("*-*.*")}  # A few are sdists.

    def add(self, wheel):
        self._wheels[wheel.name] = wheel

    @property
    def variables(self):
        return {"UV_DEFAULT_INDEX": f"{self.url}/simple", "UV_PYTHON_INSTALL_MIRROR": f"{self.url}/pythons"}

    def python_list(self, folder):
        """For UV_PYTHON_DOWNLOADS_JSON_URL, since uv's own list holds the hashes of other archives."""
        major, minor, patch = _python_facts()[0]
        entry = {
            "name": "cpython",
            "os": "linux",
            "libc": "gnu",
            "major": major,
            "minor": minor,
            "patch": patch,
            "prerelease": "",
            "sha256": None,
            "variant": None,
            "url": f"{_RELEASES}/1/python.tar.gz",
            "arch": {"family": platform.machine(), "variant": None},
        }
        path = folder / "pythons.json"
        path.write_text(
            json.dumps({f"cpython-{major}.{minor}.{patch}-linux-{platform.machine()}-gnu": entry})
        )
        return path

    def answer(self, request):
        kind, _, name = unquote(request.path).strip("/").partition("/")
        if kind == "simple":
            names = [wheel for wheel in self._wheels if _canonical(wheel.partition("-")[0]) == name]
            links = "".join(f'<a href="/files/{quote(wheel)}">{wheel}</a>' for wheel in names)
            return 200 if names else 404, {"Content-Type": "text/html"}, links.encode()
        if kind == "files" and name in self._wheels:
            return 200, {}, self._wheels[name].read_bytes()
        if kind == "pythons":
            return 200, {}, _python_archive()
        return 404, {}, b""
