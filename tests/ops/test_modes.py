"""MLX keeps one default device for the process, and each thread must still get its own."""

import threading
from concurrent.futures import ThreadPoolExecutor

from opmill_ops import modes
from opmill_ops.backend import mx
from opmill_ops.modes import Using, give_way, wait_for


def test_two_threads_each_keep_their_device(monkeypatch):
    # A stand-in, since a host with no GPU refuses to select one.
    chosen = [modes._DEFAULT.device]
    monkeypatch.setattr(mx, "set_default_device", chosen.append)
    both = threading.Barrier(2)

    def work(device, other):
        seen = []
        both.wait()
        with Using(device):
            for _ in range(500):
                with Using(other):
                    give_way()
                    seen.append(chosen[-1] is other)
                wait_for([])
                seen.append(chosen[-1] is device)
        return seen

    with ThreadPoolExecutor(2) as pool:
        assert all(map(all, pool.map(work, (mx.gpu, mx.cpu), (mx.cpu, mx.gpu))))
    assert chosen[-1] is modes._DEFAULT.device


def test_a_busy_thread_gives_way():
    inside, served = threading.Event(), threading.Event()

    def load():
        with Using(mx.cpu):
            inside.set()
            while not served.is_set():
                give_way()

    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        inside.wait()
        with Using(mx.cpu):
            assert not loading.done()
            served.set()
