"""Coordination through killed processes, Ctrl-C, broken links and a restarted scheduler."""

import contextlib
import os
import select
import signal
import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import kill_group, wait_until

from whimbrel import Client, Event, Lock, Queue, Variable

# Well under the 30 s after which a lease ends for its holder's silence alone.
BROKEN_LINK_PATIENCE_S = 20


class Relay:
    """Copies bytes to a port on loopback, and breaks the link in place of each ``period``-th read."""

    def __init__(self, address):
        self.target = ("127.0.0.1", int(address.rpartition(":")[2]))
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"tcp://127.0.0.1:{self.listener.getsockname()[1]}"
        self.period, self.links = None, 0
        self.thread = threading.Thread(target=self.serve)
        self.thread.start()

    def serve(self):
        while True:
            try:
                near, _ = self.listener.accept()
            except OSError:
                return
            self.links += 1
            with near, socket.create_connection(self.target) as far, contextlib.suppress(OSError):
                self.copy(near, far)

    def copy(self, near, far):
        reads = self.links % 5
        for end in near, far:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while True:
            for source in select.select([near, far], [], [])[0]:
                reads += 1
                if not (data := source.recv(1 << 16)) or (self.period and reads >= self.period):
                    return
                (far if source is near else near).sendall(data)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.thread.join()
        self.listener.close()


def test_links_that_keep_breaking_lose_no_item_and_no_lock(daemons):
    address = daemons.scheduler().address
    with contextlib.closing(Relay(address)) as relay, Client(address) as direct, Client(relay.address):
        items, lock, taken = Queue(), Lock(), []
        with lock:
            relay.period = 18
            for number in range(60):
                items.put(number)
                taken.append(items.get())
            with direct.as_current():
                assert not Lock(lock.name).acquire(blocking=False)
        assert (taken, items.qsize(), lock.locked()) == (list(range(60)), 0, False)
        assert relay.links > 10
        relay.period = None


def test_a_lock_ends_with_a_client_that_is_killed(cluster, client, start_script):
    holder = start_script(
        """
        import sys, whimbrel
        with whimbrel.Client(sys.argv[1]), whimbrel.Lock("killed"):
            print(flush=True)
            whimbrel.Queue("killed").get()
        """,
        cluster.scheduler_address,
    )
    assert holder.stdout.readline() == "\n"
    assert Lock("killed").locked()
    kill_group(holder)
    assert Lock("killed").acquire(timeout=BROKEN_LINK_PATIENCE_S)
    Queue("killed").put(1)
    assert Queue("killed").get(timeout=0) == 1


def test_a_task_whose_executor_crashed_gets_its_own_lock_again():
    def crash_once(lock, crashed):
        assert lock.acquire(timeout=BROKEN_LINK_PATIENCE_S)
        if not crashed.is_set():
            crashed.set()
            os.kill(os.getpid(), signal.SIGKILL)
        return lock.release()

    with Client(n_workers=1, dashboard_address=None) as client:
        assert client.submit(crash_once, Lock(), Event()).result()


def test_ctrl_c_ends_a_wait_and_its_place_in_line(cluster, run_script):
    run_script(
        """
        import signal, sys, whimbrel

        def interrupted(wait):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            try:
                wait()
            except KeyboardInterrupt:
                return True

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with whimbrel.Client(sys.argv[1]):
            items, lock = whimbrel.Queue(maxsize=1), whimbrel.Lock()
            assert interrupted(items.get)
            items.put(1)
            assert interrupted(lambda: items.put(2))
            assert (items.get(), items.qsize()) == (1, 0)
            with lock:
                assert interrupted(whimbrel.Lock(lock.name).acquire)
            assert not lock.locked()
        """,
        cluster.scheduler_address,
    )


def test_a_forked_child_has_none_of_its_parents_leases(cluster, run_script):
    run_script(
        """
        import os, sys, whimbrel
        with whimbrel.Client(sys.argv[1]), whimbrel.Lock() as lock:
            if not (child := os.fork()):
                with whimbrel.Client(sys.argv[1]):
                    won = lock.acquire(blocking=False)
                    del lock
                os._exit(won)
            assert os.waitpid(child, 0)[1] == 0
            assert lock.locked()
        """,
        cluster.scheduler_address,
    )


@pytest.mark.parametrize("restarts", [1, 2])
def test_all_that_is_shared_survives_a_killed_scheduler(daemons, tmp_path, restarts):
    state = ("--state-dir", tmp_path / "state")
    scheduler = daemons.scheduler(*state)
    address = scheduler.address
    daemons.worker(address)
    with Client(address) as first:
        future = first.submit(uuid.uuid4, pure=False)
        value = future.result()
        first.publish_dataset(data=future)
        first.set_metadata("key", 1)
        first.log_event("topic", 2)
        Variable("variable").set(3)
        Event("event").set()
        for item in 4, future:
            Queue("queue").put(item)
    with ThreadPoolExecutor() as pool, Client(address) as client, Lock("lock"):
        waiting = pool.submit(Queue("late").get)
        for _ in range(restarts):
            kill_group(scheduler)
            scheduler = daemons.scheduler(*state, port=address.rpartition(":")[2])
            assert not Lock("lock").acquire(blocking=False)
        four, future = Queue("queue").get(batch=True)
        assert future.result() == client.datasets["data"].result() == value
        assert (client.get_metadata("key"), client.get_events("topic")[0][1]) == (1, 2)
        assert (Variable("variable").get(), four, Event("event").is_set()) == (3, 4, True)
        Queue("late").put(5)
        wait_until(waiting.done)
        assert waiting.result() == 5
