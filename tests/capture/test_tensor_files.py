import pytest
import torch

from kopt.capture import tensor_files
from kopt.errors import ResourceError
from kopt.graph.convert import tensor_type
from kopt.workers.lock import DeviceLock

X = torch.arange(24.0).view(4, 6)
COMPLEX = torch.complex(X, X + 1).conj()


@pytest.mark.parametrize(
    "x", [X.T, X[1:, ::2], X[1].expand(3, 6), X[:0], X[2, 3], X.bfloat16(), X > 5, COMPLEX, COMPLEX.imag]
)
def test_a_tensor_comes_back_with_its_values_and_strides(x, tmp_path):
    tensor_files.write(tensor_files.raw_bytes(x), tmp_path / "x")
    found = tensor_files.restore(tensor_files.read(tmp_path / "x"), tensor_type(x), x.device)
    assert torch.equal(found, x) and tensor_type(found) == tensor_type(x)


def test_the_digest_sees_a_changed_or_a_moved_value():
    x = torch.randn(5000, generator=torch.Generator().manual_seed(0))
    digests = [tensor_files.digest([y]) for y in (x, x.roll(1), x.index_fill(0, torch.tensor(7), 0))]
    assert len(set(digests)) == 3 and tensor_files.digest([x.clone(), X.to_sparse()]) == digests[0]


def test_a_failed_write_names_the_file(tmp_path):
    with pytest.raises(ResourceError, match="absent"):
        tensor_files.write(tensor_files.raw_bytes(X), tmp_path / "absent" / "x")


def test_small_tensors_are_saved_in_one_turn_on_the_device_and_as_they_were(tmp_path, monkeypatch):
    lock, turns = DeviceLock("saver"), []
    lock.before_release = lambda: turns.append(1)
    monkeypatch.setattr(tensor_files, "_LARGE_BYTES", 64)
    saver, x = tensor_files.TensorWriter(lock), torch.zeros(4)
    with lock.held():
        for name in "abc":
            saver.add(x.add_(1), tmp_path / name)
        assert not turns
        saver.add(torch.full((100,), 4.0), tmp_path / "d")
        assert len(turns) == 1
    saver.flush()
    assert [tensor_files.read(tmp_path / name).view(torch.float32).mean() for name in "abcd"] == [1, 2, 3, 4]
