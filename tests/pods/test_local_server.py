"""When a local pod's SSH servers end by themselves."""

import asyncio

import pytest

from podctl.pods import local_server


@pytest.mark.parametrize("is_dismissed", [False, True])
def test_they_end_when_idle_or_dismissed_but_never_under_a_connection(monkeypatch, is_dismissed):
    monkeypatch.setattr(local_server, "_IDLE_SECONDS", 600 if is_dismissed else 0.01)

    async def use():
        usage = local_server._Usage()
        usage.count(+2)
        ending = asyncio.create_task(usage.wait_until_idle())
        if is_dismissed:
            usage.dismiss()
        for _ in range(2):
            await asyncio.sleep(0.1)
            assert not ending.done()
            usage.count(-1)
        await asyncio.wait_for(ending, 30)

    asyncio.run(use())
