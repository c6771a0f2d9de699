"""Running a streaming RPC's generator in a task that ends with the RPC."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from cri_shim.util import tasks


async def stream_from_task[T](generator: AsyncGenerator[T]) -> AsyncIterator[T]:
    """Yield the items of `generator`, and close it as soon as the RPC ends.

    If a client disconnects during a write, gRPC leaves the handler suspended until it is garbage
    collected, which is too late for a generator that holds a process or a lock.
    """
    queue: asyncio.Queue[T] = asyncio.Queue(1)

    async def fill_queue() -> Exception | None:
        try:
            async with aclosing(generator):
                async for item in generator:
                    await queue.put(item)
        except Exception as error:
            return error
        finally:
            queue.shutdown()
        return None

    producer = tasks.create_tracked_task(fill_queue())
    if rpc_task := asyncio.current_task():
        rpc_task.add_done_callback(lambda _: producer.cancel())
    with suppress(asyncio.QueueShutDown):
        while True:
            yield await queue.get()
    if error := await producer:
        raise error
