"""Configure the libraries that access `gs://`: gcsfs, TensorStore, ArrayRecord and Google's client."""

import importlib
import os
import sys

import fsspec.config


def configure_buckets(*, for_orbax: bool = False) -> None:
    """Call before Orbax or gcsfs is imported."""
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    # Other hosts write to the same folders, so a cached listing may be stale.
    settings: dict[str, object] = {"cache_timeout": 0}
    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
    if emulator not in ("", "default"):
        # That variable means another server and no credentials, but some libraries need their own settings.
        address = emulator if "://" in emulator else f"http://{emulator}"
        os.environ["STORAGE_EMULATOR_HOST"] = address
        settings["token"] = "anon"
        os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", address)
        os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "anonymous")  # TensorStore has no other way.
        os.environ.setdefault("CLOUD_STORAGE_EMULATOR_ENDPOINT", address)  # ArrayRecord's C++ client
        os.environ["NO_GCE_CHECK"] = "true"
        if for_orbax:
            _hide_storage_control()
    for protocol in ("gs", "gcs"):
        fsspec.config.conf[protocol] = settings | fsspec.config.conf.get(protocol, {})
        fsspec.register_implementation(
            protocol, "trainer.runtime.bucket_file_system.BucketFileSystem", clobber=True
        )


def _hide_storage_control() -> None:
    """Hide the Storage Control client, so that Orbax does not ask Google for an emulated bucket's type."""
    importlib.import_module("gcsfs")  # gcsfs must import it first, but does not call it for an emulator.
    vars(sys.modules["google.cloud"]).pop("storage_control_v2", None)
    sys.modules["google.cloud.storage_control_v2"] = None  # type: ignore[assignment]
