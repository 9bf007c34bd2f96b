"""CUDA graphs for a CPU. A capture runs nothing, and a replay runs only the compiled code, on the captured addresses.

As on a GPU, all graphs of a pool share its memory. It is spoilt after each replay, so that a missed copy shows.
"""

import threading

import torch

from kopt._torch.serving import compiled_code, inductor
from kopt._torch.serving.tensors import borrowed, in_new_memory, on_storage
from kopt.runtime import recording_cache

_capture = threading.local()


def launching(code):
    """Compiled code, as a kernel that a capture notes."""

    def launch(*args):
        if (launches := getattr(_capture, "launches", None)) is None:
            return code(*args)
        with torch.random.fork_rng([]):
            made = code(*_moved(args, lambda storage: storage.clone()))
        outputs = _moved(made, _capture.allocate)
        launches.append((code, list(map(borrowed, args)), list(map(borrowed, outputs))))
        return outputs

    return launch


def _moved(values, place):
    storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in values if isinstance(x, torch.Tensor)}
    new = {address: place(storage) for address, storage in storages.items()}
    return [
        on_storage(x, new[x.untyped_storage().data_ptr()], x.storage_offset()) if isinstance(x, torch.Tensor) else x
        for x in values
    ]


class FakeGraphs:
    users_capture, busy = False, None

    def __init__(self, device):
        self.renew()

    @staticmethod
    def serves(device):
        return True

    def in_users_capture(self):
        return self.users_capture

    def enter(self):
        assert self.busy is None
        self.busy = threading.get_ident()

    def leave(self):
        assert self.busy == threading.get_ident()
        for block in self._pool:
            block.fill_(0xFF)
        self.busy = None

    def capture(self, code, args, copied):
        pool, given = self._pool, list(args)
        free = sorted(pool, key=lambda block: block.nbytes())

        def allocate(like):
            block = next((x for x in free if x.nbytes() >= like.nbytes()), None)
            if block is None:
                pool.append(block := torch.UntypedStorage(like.nbytes()))
            free[:] = [x for x in free if x is not block]
            return block[: like.nbytes()].copy_(like)

        for position in copied:
            x = args[position]
            given[position] = on_storage(x, allocate(in_new_memory(x).untyped_storage()), 0).as_strided(
                x.shape, x.stride()
            )
            first = tuple(slice(None if step else 1) for step in x.stride())
            given[position][first] = x[first]  # only so that the trial run has valid indices
        _capture.launches, _capture.allocate = (launches := []), allocate
        try:
            outputs = code(*given)
        finally:
            _capture.launches = None

        def replay(keep=pool):
            assert self.busy == threading.get_ident()
            for launch, inputs, results in launches:
                for result, made in zip(results, launch(*inputs), strict=True):
                    if isinstance(made, torch.Tensor):
                        result.untyped_storage().copy_(made.untyped_storage())

        return replay, [borrowed(given[position]) for position in copied], list(map(borrowed, outputs))

    def nbytes(self):
        return sum(block.nbytes() for block in self._pool)

    def renew(self):
        self._pool = []


def install(monkeypatch, compile_graph=lambda module, inputs, config: module.forward):
    restore = compiled_code.restore
    monkeypatch.setattr(recording_cache, "CudaGraphs", FakeGraphs)
    monkeypatch.setattr(inductor, "compile_graph", lambda *args, **named: launching(compile_graph(*args, **named)))
    monkeypatch.setattr(compiled_code, "restore", lambda *args: launching(restore(*args)))
