from concurrent.futures import ThreadPoolExecutor

import pytest

from softleap.kernels.cuda.cache import cached


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("SOFTLEAP_CACHE", str(tmp_path / "not" / "yet"))
    return tmp_path / "not" / "yet"


@pytest.mark.parametrize("length", [0, 10, -1])
def test_a_damaged_file_is_built_again(folder, length):
    assert cached("key", lambda: b"first") == b"first"
    assert cached("key", lambda: b"second") == b"first"
    (path,) = folder.iterdir()
    path.write_bytes(path.read_bytes()[:length])
    assert cached("key", lambda: b"third") == b"third"
    assert cached("key", lambda: b"fourth") == b"third"


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.parent.write_text("a file in the way")
    assert cached("key", lambda: b"image") == b"image"


def test_writers_that_race_leave_one_whole_file(folder):
    image = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cached("key", lambda: image), range(16))) == {image}
    assert len(list(folder.iterdir())) == 1
    assert cached("key", lambda: b"another") == image
