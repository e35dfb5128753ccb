"""Concurrent use of one model."""

import threading

import pytest
import tiny
import torch

from mmfsod.inference.prefetch import parallel_map

CPU = torch.device("cpu")


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


def test_parallel_map_on_cpu_splits_and_restores_thread_count(two_threads):
    assert list(parallel_map(lambda n: (n, torch.get_num_threads()), range(9), CPU)) == [
        (n, 1) for n in range(9)
    ]
    later_thread_counts = []
    thread = threading.Thread(target=lambda: later_thread_counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert later_thread_counts == [torch.get_num_threads()] == [2]


def test_roi_head_concurrent_calls_return_separate_embeddings(two_threads):
    model, barrier = tiny.build_tiny_detector(), threading.Barrier(2, timeout=30)
    maps = model.extract_feat(tiny.build_batch([])[0])

    def wait_at_barrier(*_):
        barrier.wait()

    def count_embeddings(count):
        return len(model.roi_head.forward_rois(maps, torch.tensor([[0.0, 1, 1, 20, 20]] * count)).embeddings)

    model.roi_head.bbox_head.register_forward_pre_hook(wait_at_barrier)
    assert list(parallel_map(count_embeddings, [1, 2, 3, 4], CPU)) == [1, 2, 3, 4]
