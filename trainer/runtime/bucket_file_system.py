"""A gcsfs that retries through outages, and works for an account with access only to a bucket's objects."""

import asyncio
import logging
from typing import Any

import gcsfs

from trainer.spec.errors import TransientError, summary
from trainer.spec.faults import Backoff, is_transient


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gcsfs logs a traceback when it gives up on a request, even though we go on trying."""
    fault = record.exc_info and record.exc_info[1]
    return not (fault and is_transient(fault))


logging.getLogger("gcsfs").addFilter(_is_worth_logging)


class BucketFileSystem(gcsfs.GCSFileSystem):
    async def _request(self, *arguments: Any, **options: Any) -> Any:
        """Retry transient errors. Every call through `epath` or `fsspec` comes here, including Orbax's.

        The final error is not an `OSError`, because `isdir` and `walk` would take that for a missing file.
        """
        backoff = Backoff("Cloud Storage")
        while True:
            try:
                return await super()._request(*arguments, **options)
            except Exception as fault:
                if not is_transient(fault):
                    raise
                if (pause := backoff.pause_after(fault)) is None:
                    raise TransientError(
                        f"Cloud Storage does not answer: {summary(fault)}.", hint="Try again in a while."
                    ) from fault
            await asyncio.sleep(pause)

    async def _info(self, path: str, *arguments: Any, **options: Any) -> dict[str, Any]:
        """Report an empty bucket as a folder. gcsfs thinks it is missing, given only object access."""
        try:
            return await super()._info(path, *arguments, **options)
        except FileNotFoundError:
            bucket = self._strip_protocol(path).rstrip("/")
            if "/" in bucket:
                raise
        await self._call("GET", "b/{}/o", bucket, maxResults=1)  # This fails if the bucket really is missing.
        return {"name": bucket, "size": 0, "type": "directory"}
