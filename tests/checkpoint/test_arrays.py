"""Block-wise transfer, checksums and error translation of stored arrays."""

import ctypes
import errno
import types

import jax
import numpy as np
import pytest
import tensorstore as ts

from jaxreplay.checkpoint import arrays, database, store
from tests.checkpoint.common import DATA


def make_row_sharding(count):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:count]), "x")
    return jax.NamedSharding(mesh, jax.P(None, "x"))


def read_stored_array(path, like, device_count=1, **options):
    like = jax.ShapeDtypeStruct(like.shape, like.dtype)
    return store.read_checkpoint(
        path,
        lambda _, reader: reader.array("x", like, make_row_sharding(device_count), 1, **options),
    )


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Saves two vmapped arrays of 4 x 1009 rows, a prime, from four devices and in small blocks."""
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 2**12)
    monkeypatch.setattr(arrays, "_BLOCK_BYTES", 2**14)
    x = np.arange(2 * 4036 * 3, dtype=np.int32).reshape(2, 4036, 3)
    store.write_checkpoint(
        tmp_path, {"jaxreplay_format": 1}, {"x": jax.device_put(x, make_row_sharding(4))}, True
    )
    return x


def test_chunk_and_block_sizes_hold_for_a_prime_length(tmp_path, table):
    with database.open_for_reading(tmp_path / "jaxreplay_1" / "arrays") as kvstore:
        assert table.nbytes / 2**12 < len(kvstore.list().result()) < table.nbytes / 2**11
    sizes = []
    loaded = read_stored_array(
        tmp_path, table, convert=lambda block: sizes.append(block.nbytes) or block
    )
    np.testing.assert_array_equal(loaded, table, strict=True)
    assert max(sizes) <= 2**14 and len(sizes) < table.nbytes / 2**13


def test_single_row_chunks_from_orbax_are_read_in_one_block(tmp_path):
    x, calls = np.arange(1009, dtype=np.int32).reshape(1, 1009, 1), []
    store.write_checkpoint(tmp_path, {"jaxreplay_format": 1}, {}, True)
    with database.open_for_writing(tmp_path / "jaxreplay_1" / "arrays") as kvstore:
        spec = {"driver": "zarr", "metadata": {"chunks": [1, 1, 1], "compressor": None}}
        stored = ts.open(spec, kvstore=kvstore / "x/", create=True, dtype=ts.int32, shape=x.shape)
        stored.result().write(x).result()
    loaded = read_stored_array(tmp_path, x, convert=lambda block: calls.append(1) or block)
    np.testing.assert_array_equal(loaded, x, strict=True)
    assert len(calls) == 1


def test_rows_are_remapped_and_converted_block_by_block(tmp_path, table):
    rows, sizes = np.stack([np.arange(5000) % 4036, (np.arange(5000) + 4000) // 3]), []

    def convert_block(block):
        sizes.append(block.nbytes)
        return block[..., 1:] / np.float32(2)

    expected = np.float32([table[0, rows[0], 1:], table[1, rows[1], 1:]]) / 2
    loaded = read_stored_array(
        tmp_path, expected, device_count=2, source_rows=rows, convert=convert_block
    )
    np.testing.assert_array_equal(loaded, expected, strict=True)
    assert max(sizes) <= 2**14
    with pytest.raises(arrays.MismatchError, match=r"int32\[2, 4036, 3\], but float32"):
        read_stored_array(tmp_path, expected)


@pytest.mark.parametrize("row", [0, 1009, 4035], ids=["first", "between-shards", "last"])
def test_zeroed_bytes_are_detected_on_another_number_of_devices(tmp_path, table, row):
    np.testing.assert_array_equal(read_stored_array(tmp_path, table, device_count=2), table)
    for file in tmp_path.glob("*/arrays/d/*"):
        file.write_bytes(file.read_bytes().replace(table[1, row].tobytes(), bytes(12)))
    with pytest.raises(ValueError, match=r"truncated.*its x cannot be read"):
        read_stored_array(tmp_path, table, device_count=2)


def test_file_system_error_is_not_reported_as_corruption(tmp_path, table):
    for file in list(tmp_path.glob("*/arrays/d/*")):
        file.unlink()
        file.symlink_to(file.name)  # Unlike a permission, a symlink loop also fails for root.
    with pytest.raises(OSError) as failure:
        read_stored_array(tmp_path, table)
    assert failure.value.errno == errno.ELOOP


def test_windows_error_codes_are_translated(monkeypatch):
    # ERROR_PATH_NOT_FOUND, ERROR_ACCESS_DENIED and ERROR_DISK_FULL.
    errnos = {3: errno.ENOENT, 5: errno.EACCES, 112: errno.ENOSPC}
    monkeypatch.setattr(database, "sys", types.SimpleNamespace(platform="win32"), raising=False)
    monkeypatch.setattr(ctypes, "WinError", lambda code: OSError(errnos[code], ""), raising=False)
    missing, denied, full = (
        database.extract_os_error(ValueError(f"[os_error_code='{code}']"), DATA) for code in errnos
    )
    assert missing is None  # A missing file means that the checkpoint is corrupt.
    assert isinstance(denied, PermissionError)
    assert (full.errno, full.filename) == (errno.ENOSPC, str(DATA))
