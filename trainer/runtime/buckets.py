"""Set up the libraries through which `gs://` is reached: gcsfs, TensorStore, ArrayRecord and Google's own."""

import importlib
import os
import sys

import fsspec.config


def configure_buckets(*, for_orbax: bool = False) -> None:
    """Call before Orbax or gcsfs is imported."""
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    # Other hosts write to the same folders, so a remembered listing may be wrong.
    settings: dict[str, object] = {"cache_timeout": 0}
    emulator = os.environ.get("STORAGE_EMULATOR_HOST", "")
    if emulator not in ("", "default"):
        # That variable means another server and no credentials, but not every library reads it so.
        address = os.environ["STORAGE_EMULATOR_HOST"] = (
            emulator if "://" in emulator else f"http://{emulator}"
        )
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
    """Orbax would ask that service of Google's what kind of bucket it is. Without the module it does not."""
    importlib.import_module("gcsfs")  # which needs it, and knows not to call it
    vars(sys.modules["google.cloud"]).pop("storage_control_v2", None)
    sys.modules["google.cloud.storage_control_v2"] = None  # type: ignore[assignment]
