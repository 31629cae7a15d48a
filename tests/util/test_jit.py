import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest

import isolarm
from isolarm.util.arrays import Floats, Floats2D, Ints, Ints2D, Ints3D
from isolarm.util.jit import Kernel, kernel, kernel_with
from isolarm.util.jit.cache import remove_unused_entries


def run_zscore(tmp_path, cache_directory):
    """Run a kernel from a copy of the package in which no `__pycache__` can be created."""
    package = shutil.copytree(
        Path(isolarm.__file__).parent,
        tmp_path / "isolarm",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (package / "util" / "__pycache__").touch()
    script = "import isolarm; print(isolarm.detector('zscore').fit([[0], [2]]).score([[4]])[0])"
    env = dict.fromkeys(["NUMBA_CACHE_DIR", "XDG_CACHE_HOME", "HOME"], str(cache_directory))
    env["NUMBA_CACHE_LOCATOR_CLASSES"] = ""  # numba's default locators
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ | env
    )
    assert float(output) == 3


def test_kernels_are_cached_on_disk(tmp_path):
    run_zscore(tmp_path, tmp_path / "cache")
    assert list(tmp_path.glob("cache/**/*.kernel"))


def test_kernels_run_without_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    run_zscore(tmp_path, tmp_path / "file" / "cache")
    assert not list(tmp_path.glob("**/*.kernel"))


@kernel
def add_offset(value, offset):
    return value + offset


def test_callee_is_compiled_once_for_different_constants():
    assert numba.njit(lambda value: add_offset(value, 1) + add_offset(value, 2))(10) == 23
    assert len(add_offset._callee.signatures) == 1


@kernel_with(_nrt=False)
def scale_rows(rows: Floats2D, factor: float, output: tuple[Floats, int]) -> None:
    for row in range(len(rows)):
        output[0][row] = rows[row, output[1]] * factor


def test_equivalent_arguments_share_one_signature():
    rows = np.arange(12.0).reshape(3, 4)
    read_only = np.frombuffer(rows.tobytes()).reshape(3, 4)
    for source in (rows, read_only, np.asfortranarray(rows), np.repeat(rows, 2, 1)[:, ::2]):
        for factor in (2.0, 2, np.float32(2)):
            for output in (np.zeros(3), np.zeros(6)[::2]):
                scale_rows(source, factor, (output, np.int32(1)))
                assert output.tolist() == [2, 10, 18]
    assert len(scale_rows.compiled.signatures) == 1


def test_undeclared_signature_warns_and_is_not_truncated(monkeypatch):
    @kernel
    def double_value(value: int) -> int:
        return 2 * value

    monkeypatch.setattr(Kernel, "warn_if_unprepared", True)
    with pytest.warns(RuntimeWarning, match="double_value: its annotations do not match"):
        assert double_value(1.25) == 2.5
    with pytest.warns(RuntimeWarning, match="not among the kernels that were loaded"):
        assert double_value(2) == 4


@kernel_with(_nrt=False)
def mix_elements(cube: Ints3D, indices: Ints2D, results: Ints) -> None:
    for row in range(len(indices)):
        i, j, k = indices[row, 0], indices[row, 1], indices[row, -1]
        results[np.uint64(row)] = cube[i, j, k] * 3 - cube[-1, j, 0] // 2 + cube[i][j][k] ** 2
        cube[i, j, k] = results[row - 1] % 7


def test_indexing_and_operators_match_python():
    generator = np.random.default_rng(0)
    cube = generator.integers(-50, 50, (3, 4, 5))
    indices = generator.integers([-3, -4, -5], [3, 4, 5], (200, 3))
    actual, expected = ([cube.copy(), indices, np.zeros(200, np.int64)] for _ in range(2))
    mix_elements(*actual)
    mix_elements.py_func(*expected)
    assert all(map(np.array_equal, actual, expected))


_MODULE = """
from isolarm.util.jit import kernel
import constants

@kernel
def compute_value(value: int) -> int:
    return constants.add_one(value) * constants.FACTOR
"""
_CONSTANTS = """
from isolarm.util.jit import kernel
FACTOR = {}

@kernel
def add_one(value):
    return value + {}
"""


@pytest.fixture
def import_kernel(tmp_path, monkeypatch):
    """Return a function that imports a new kernel, whose callee and constant are in a module."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    (tmp_path / "cached_module.py").write_text(_MODULE)

    def import_again(factor=2, increment=1):
        (tmp_path / "constants.py").write_text(_CONSTANTS.format(factor, increment))
        remove_modules()
        return importlib.import_module("cached_module").compute_value

    def remove_modules():
        for name in ("cached_module", "constants"):
            sys.modules.pop(name, None)

    yield import_again
    remove_modules()


def test_damaged_entry_is_recompiled(import_kernel, tmp_path):
    assert import_kernel()(1) == 4
    (path,) = tmp_path.rglob("*.kernel")
    content = path.read_bytes()
    for damaged in (b"", content[:-100], content[:500] + b"\xff" * 8 + content[508:]):
        path.write_bytes(damaged)
        assert not import_kernel().dispatcher.is_cached()
        assert import_kernel()(1) == 4
        assert import_kernel().dispatcher.is_cached()


def test_change_in_another_module_invalidates_entry(import_kernel, tmp_path):
    assert import_kernel()(1) == 4
    assert import_kernel(factor=3)(1) == 6
    latest = import_kernel(increment=2)
    assert latest(1) == 6
    (tmp_path / "__pycache__/old.nbi").touch()
    remove_unused_entries([latest])
    assert len(list((tmp_path / "__pycache__").iterdir())) == 1
    assert import_kernel(increment=2).dispatcher.is_cached()


def test_entry_of_read_only_installation_is_used(import_kernel, tmp_path, monkeypatch):
    assert import_kernel()(1) == 4

    def deny_access(locator):
        raise PermissionError("read-only file system")

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", deny_access)
    reader = import_kernel()
    assert reader.dispatcher.cache.directory is None
    assert reader(1) == 4
    assert reader.compiled._cache_hits


def test_failed_cache_write_does_not_fail_the_call(import_kernel, tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "replace", raise_disk_full)
    assert import_kernel()(1) == 4
    assert not list((tmp_path / "__pycache__").iterdir())
