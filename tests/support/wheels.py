"""Packages for the tests' index."""

import io
import zipfile


def wheel_of(name, version, modules=()):
    """The same bytes each time. Its modules are empty."""
    facts = {
        "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    files = {f"{name}-{version}.dist-info/{file}": text for file, text in facts.items()}
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for path, text in (files | dict.fromkeys(modules, "")).items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return content.getvalue()
