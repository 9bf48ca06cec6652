import pytest

from cleveragents.core import cache


def test_load_or_compute_computes_only_missing_keys(tmp_path):
    requests = []

    def compute(keys):
        requests.append(keys)
        return ((key, key.upper()) for key in keys)

    cache.load_or_compute(tmp_path / "cache", ["a", "b"], compute)
    assert cache.load_or_compute(tmp_path / "cache", ["b", "c"], compute, ["b", "c"]) == {"b": "B", "c": "C"}
    assert requests == [["a", "b"], ["c"]]


def test_load_or_compute_saves_progress_when_interrupted(tmp_path):
    def compute(keys):
        yield keys[0], 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.load_or_compute(tmp_path / "cache", ["a", "b"], compute)
    assert cache.load_value(tmp_path / "cache") == {"a": 1}


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-1], lambda data: data.replace(b"x", b"y")])
def test_load_value_of_corrupt_file_is_a_miss(tmp_path, corrupt):
    cache.save_value(path := tmp_path / "cache", {"key": "xxx"})
    path.write_bytes(corrupt(path.read_bytes()))
    assert cache.load_value(path) is None
