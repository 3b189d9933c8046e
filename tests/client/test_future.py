"""An operation's result reaches every kind of waiter, whenever it began to wait."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from kvrouterd_client._session.future import LightFuture


def test_a_wait_that_times_out_leaves_nothing_behind():
    ending = LightFuture()
    assert not any(ending.wait(timeout_s) for timeout_s in (-1, 0, 0.001))
    assert not ending._wakers
    ending.set(7)
    assert ending.wait(0) and ending.result() == 7


def test_no_thread_or_task_misses_a_result_that_races_with_its_wait():
    with ThreadPoolExecutor(4) as threads:
        for value in range(300):
            ending, start = LightFuture(), threading.Barrier(5)

            def block(ending=ending, start=start):
                start.wait()
                return ending.wait(10) and ending.result()

            def run_task(ending=ending, start=start):
                start.wait()
                return asyncio.run(asyncio.wait_for(ending.await_result(), 10))

            waiters = [threads.submit(wait) for wait in (block, block, block, run_task)]
            start.wait()
            ending.set(value)
            assert [waiter.result(5) for waiter in waiters] == [value] * 4


def test_a_task_whose_loop_has_closed_does_not_keep_the_result_from_others():
    ending, loop = LightFuture(), asyncio.new_event_loop()
    waiting = ending.await_result()

    async def begin_to_wait():
        waiting.send(None)

    loop.run_until_complete(begin_to_wait())
    loop.close()
    ending._wakers.append((woken := threading.Event()).set)
    ending.set(7)
    assert woken.is_set()
    waiting.close()
