"""Keeps tensors alive for as long as a CUDA graph that recorded their addresses.

torch does not say when a CUDA graph is destroyed, but the driver does: it calls the destructor of any "user
object" that the graph holds. That happens on a thread that must not run Python, so it only posts a semaphore.
ROCm has another driver, so there the tensors are kept until the process ends.
"""

import ctypes
import threading
from collections.abc import Iterable
from ctypes import byref, c_int, c_uint64, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SEMAPHORE_BYTES = 64
_NO_DESTRUCTOR_SYNC = _MOVE_REFERENCE = 1


class _Capture(NamedTuple):
    destroyed: c_void_p  # the semaphore
    tensors: dict[int, Tensor]


_lock = threading.Lock()
_held: dict[int, _Capture] = {}  # by the capture's id
_held_for_good: dict[int, Tensor] = {}


@cache
def _libraries() -> tuple[Any, Any]:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = c_void_p
    return libc, ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"CUDA driver error {status} while tying a Graph to a CUDA graph")


def hold_for_capture(stream: int, tensors: Iterable[Tensor]) -> None:
    """Keep `tensors` until the graph that `stream` is capturing, and all that were made from it, are gone."""
    if torch.version.hip is not None:
        _held_for_good.update((id(tensor), tensor) for tensor in tensors)
        return
    libc, driver = _libraries()
    state, capture, graph, user_object = c_int(), c_uint64(), c_void_p(), c_void_p()
    _check(
        driver.cuStreamGetCaptureInfo_v2(
            c_void_p(stream), byref(state), byref(capture), byref(graph), None, None
        )
    )
    with _lock:
        if capture.value not in _held:
            # Not Python's memory, since the destructor may run while the interpreter shuts down.
            destroyed = c_void_p(libc.malloc(_SEMAPHORE_BYTES))
            libc.sem_init(destroyed, 0, 0)
            _check(
                driver.cuUserObjectCreate(
                    byref(user_object), destroyed, libc.sem_post, 1, _NO_DESTRUCTOR_SYNC
                )
            )
            _check(driver.cuGraphRetainUserObject(graph, user_object, 1, _MOVE_REFERENCE))
            _held[capture.value] = _Capture(destroyed, {})
        _held[capture.value].tensors.update((id(tensor), tensor) for tensor in tensors)


def release_finished_captures() -> None:
    with _lock:
        for capture, (destroyed, _) in list(_held.items()):
            libc, _ = _libraries()
            if libc.sem_trywait(destroyed) == 0:
                del _held[capture]
                libc.free(destroyed)
