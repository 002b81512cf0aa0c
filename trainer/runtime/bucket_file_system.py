"""gcsfs, for an account that has rights to a bucket's objects and none to the bucket itself."""

from typing import Any

import gcsfs


class BucketFileSystem(gcsfs.GCSFileSystem):
    async def _info(self, path: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        """gcsfs takes such a bucket for missing while it is empty, and then makes no folder in it."""
        try:
            return await super()._info(path, *arguments, **options)
        except FileNotFoundError:
            bucket = self._strip_protocol(path).rstrip("/")
            if "/" in bucket:
                raise
        await self._call("GET", "b/{}/o", bucket, maxResults=1)  # which fails if it really is missing
        return {"name": bucket, "size": 0, "type": "directory"}
