"""gcsfs, made to wait out an outage, and to work for an account with rights only to a bucket's objects."""

import asyncio
import logging
from typing import Any

import gcsfs

from trainer.spec.errors import PassingError, summary
from trainer.spec.faults import Backoff, is_passing


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gcsfs logs a traceback when it gives up on a request, even though we go on trying."""
    fault = record.exc_info and record.exc_info[1]
    return not (fault and is_passing(fault))


logging.getLogger("gcsfs").addFilter(_is_worth_logging)


class BucketFileSystem(gcsfs.GCSFileSystem):
    async def _request(self, *arguments: Any, **options: Any) -> Any:
        """Every call to a bucket through `epath` or `fsspec` waits here, Orbax's included.

        What it raises in the end is no `OSError`, which `isdir` and `walk` would take for "not there".
        """
        backoff = Backoff("Cloud Storage")
        while True:
            try:
                return await super()._request(*arguments, **options)
            except Exception as fault:
                if not is_passing(fault):
                    raise
                if (pause := backoff.pause_after(fault)) is None:
                    raise PassingError(
                        f"Cloud Storage does not answer: {summary(fault)}.", hint="Try again in a while."
                    ) from fault
            await asyncio.sleep(pause)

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
