"""Decoding and conversion on background threads, so that they do not stall the GPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

PREFETCH_COUNT = 3
THREAD_COUNT = 4


def prefetch_items[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items`, which must not contain None. An exception is raised at the position of the item that caused it."""
    iterator, executor = iter(items), ThreadPoolExecutor(1)
    try:
        pending = deque(executor.submit(next, iterator, None) for _ in range(PREFETCH_COUNT))  # type: ignore[call-arg]
        while (item := pending.popleft().result()) is not None:
            pending.append(executor.submit(next, iterator, None))  # type: ignore[call-arg]
            yield item
    finally:
        executor.shutdown(wait=False, cancel_futures=True)  # the garbage collector may run this on the worker thread


def map_in_threads[T, R](function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Apply `function` concurrently, preserving order. `items` is consumed on the calling thread."""
    executor = ThreadPoolExecutor(THREAD_COUNT)
    try:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) > THREAD_COUNT:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
