"""The threads that wait for ZeRO's messages."""

import threading

from halfstep.distributed.waiters import Waiting


def test_one_thread_serves_calls_in_a_row():
    threads = set()
    for _ in range(5):
        assert Waiting(lambda: threads.add(threading.current_thread())).join()
    assert len(threads) == 1
    assert threading.current_thread() not in threads


def test_a_call_that_is_stuck_holds_up_no_other():
    release = threading.Event()
    stuck = Waiting(release.wait)
    assert not stuck.join(0)
    assert Waiting(lambda: None).join()
    assert not stuck.join(0.001)
    release.set()
    assert stuck.join()
    assert stuck.join(0)
