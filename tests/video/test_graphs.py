"""When the signals become a CUDA graph. Only `torch.cuda` is faked, so what a real capture records is not tested."""

import gc
import threading
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch
from tqdm import TMonitor, tqdm

import salicache
from salicache import signals
from salicache.signals import arrays, graphs


class OnCuda(torch.Tensor):
    is_cuda = True

    def cpu(self):
        return self.as_subclass(torch.Tensor).clone()


class Cuda:
    """Stands in for `CUDAGraph`, with one kernel, `double`, whose replay reads and writes the recorded tensors."""

    def __init__(self):
        self.captures, self.replays, self.recording, self.broken = 0, 0, None, False

    def double(self, frames):
        rows = frames * 2
        if self.recording is not None:
            if self.broken:
                raise RuntimeError("operation not permitted when stream is capturing")
            self.recording.append(partial(torch.mul, frames, 2, out=rows.zero_()))
        return rows

    def run(self, count, key="double", value=1.0):
        rows = graphs.run(self.double, torch.full((count, 2), value).as_subclass(OnCuda), key)
        assert rows.tolist() == [[2 * value] * 2] * count

    def graph(cuda):
        class Graph(list):
            def capture_begin(self, capture_error_mode):
                cuda.captures, cuda.recording = cuda.captures + 1, self

            def capture_end(self):
                cuda.recording = None

            def replay(self):
                cuda.replays += 1
                for kernel in self:
                    kernel()

        return Graph()


@pytest.fixture
def cuda(monkeypatch):
    fake, every_thread = Cuda(), threading.enumerate
    earlier = set(every_thread()) - {threading.current_thread()}  # left by other tests
    monkeypatch.setattr(threading, "enumerate", lambda: [each for each in every_thread() if each not in earlier])
    monkeypatch.setattr(graphs, "_seen", set())
    monkeypatch.setattr(graphs, "_graphs", {})
    monkeypatch.setattr(torch.cuda, "CUDAGraph", fake.graph)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return fake


@contextmanager
def another_thread():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_shape_is_captured_when_it_comes_again_and_replayed_on_new_frames(cuda):
    cuda.run(8)
    assert cuda.captures == 0
    for value in (2.0, 3.0, 4.0):
        cuda.run(8, value=value)
    assert (cuda.captures, cuda.replays) == (1, 3)


def test_the_first_two_to_come_twice_keep_the_graphs(cuda):
    for count, key in [(7, "a"), (8, "a"), (8, "b"), (8, "a"), (8, "b"), (7, "a"), (7, "a")]:
        cuda.run(count, key)
    assert (cuda.captures, cuda.replays) == (2, 2)
    cuda.run(8, "a")
    assert (cuda.captures, cuda.replays) == (2, 3)


def test_no_graph_without_a_key_or_off_cuda(cuda):
    for _ in range(3):
        cuda.run(8, key=None)
        graphs.run(cuda.double, torch.ones(8, 2), "double")
    assert cuda.captures == 0


def test_shapes_are_not_remembered_without_end(cuda):
    for count in range(1, graphs._MOST_SHAPES + 10):
        cuda.run(count)
    assert len(graphs._seen) == graphs._MOST_SHAPES


def test_another_thread_puts_off_a_capture_but_not_a_replay(cuda):
    with another_thread():
        cuda.run(8)
        cuda.run(8)
    assert cuda.captures == 0
    cuda.run(8)
    with another_thread():
        cuda.run(8, value=2.0)
    assert (cuda.captures, cuda.replays) == (1, 2)


def test_a_progress_bar_is_not_another_thread(cuda):
    monitor = TMonitor(tqdm, 60)
    try:
        cuda.run(8)
        cuda.run(8)
    finally:
        monitor.exit()
    assert cuda.captures == 1


def test_a_failed_capture_is_ended_warns_once_and_is_not_tried_again(cuda):
    cuda.broken = True
    with pytest.warns(UserWarning, match="without a CUDA graph") as caught:
        for _ in range(4):
            cuda.run(8)
    assert (len(caught), cuda.captures, cuda.replays) == (1, 1, 0)
    assert arrays.TABLES_USED.get() is None


def test_a_graph_captured_in_inference_mode_replays_outside_it(cuda):
    with torch.inference_mode():
        cuda.run(8)
        cuda.run(8)
    cuda.run(8, value=2.0)
    assert cuda.replays == 2


def test_a_graph_keeps_its_constants_after_the_cache_drops_them(cuda):
    frames = torch.ones(2, 6, 6).as_subclass(OnCuda)
    for _ in range(2):
        graphs.run(partial(arrays.shrink, size=3), frames, "shrink")
    constant = weakref.ref(arrays.table(frames, "area", 6, 3))
    arrays._table.cache_clear()
    gc.collect()
    assert constant() is not None


def test_only_built_in_signals_have_a_key(monkeypatch):
    keys, geometry = [], salicache.model_geometry("llava-onevision-7b")
    monkeypatch.setattr(graphs, "run", lambda work, frames, key: keys.append(key) or work(frames))
    monkeypatch.setitem(signals.SIGNALS, "mine", signals.SIGNALS["motion"])
    monkeypatch.setitem(signals.SIGNALS, "change", signals.SIGNALS["motion"])
    for names in (["motion", "saliency"], ["motion", "mine"], ["change"]):
        signals.rows_on_device(torch.zeros(2, 3, 8, 8), geometry, names)
    assert keys == [("motion", "saliency"), None, None]


def test_built_in_signals_never_wait_for_the_device():
    """A meta tensor has no values, so reading one on the host fails, as it would in a capture."""
    rows = signals._rows(torch.empty(3, 3, signals.SIZE, signals.SIZE, device="meta"), list(signals.SIGNALS))
    assert len(rows) == 3
