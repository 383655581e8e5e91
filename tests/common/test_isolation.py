import multiprocessing
import os
import signal
import time

import pytest

from trt_quant.common.isolation import Crash, Killed, run_in_child, run_in_thread

pytestmark = pytest.mark.forks


def test_the_result_and_the_status_come_back():
    def work(say, stop):
        say("halfway")
        time.sleep(0.1)
        return b"x" * 10**7, os.getpid()

    said = []
    content, pid = run_in_child(work, said.append)
    assert (content, "halfway" in said) == (b"x" * 10**7, True)
    assert pid != os.getpid()


def test_a_crash_says_how_it_ended_and_what_it_printed():
    def work(say, stop):
        os.write(2, b"last words")
        os.kill(os.getpid(), signal.SIGSEGV)

    with pytest.raises(Crash, match=r"Segmentation fault\. last words"):
        run_in_child(work, print)


def test_a_child_that_is_killed_says_how_much_memory_it_held():
    def work(say, stop):
        held = b"x" * 10**8
        say("full")
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
        return held

    with pytest.raises(Killed) as caught:
        run_in_child(work, lambda text: None)
    assert caught.value.memory > 10**8


def test_an_exception_is_raised_in_the_caller():
    with pytest.raises(ZeroDivisionError):
        run_in_child(lambda say, stop: 1 / 0, print)


@pytest.mark.parametrize("run", [run_in_child, run_in_thread])
def test_ctrl_c_stops_the_work(run, tmp_path):
    runner, beat = os.getpid(), tmp_path / "beat"

    def work(say, stop):
        beat.write_text("")
        os.kill(runner, signal.SIGUSR1)
        if not stop.wait(1):
            beat.write_text("went on")

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(work, lambda text: None)
    finally:
        signal.signal(signal.SIGUSR1, before)
    time.sleep(1.5)
    assert beat.read_text() == ""


def test_an_error_that_cannot_be_pickled_keeps_its_text():
    class LocalError(Exception):
        pass

    def work(say, stop):
        raise LocalError("out of luck")

    with pytest.raises(RuntimeError, match="LocalError: out of luck"):
        run_in_child(work, lambda text: None)


def answer_from_a_child(connection):
    connection.send(run_in_child(lambda say, stop: (b"plan", "notes"), print))


def test_it_works_in_a_daemon_such_as_a_pools_worker():
    receiving, sending = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(
        target=answer_from_a_child, args=[sending], daemon=True
    )
    worker.start()
    sending.close()
    assert receiving.recv() == (b"plan", "notes")
    worker.join()
