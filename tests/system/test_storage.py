import pytest

from workbench.device.system.storage import source_key


def test_a_cache_key_cannot_rest_on_code_that_has_moved():
    with pytest.raises(FileNotFoundError, match="moved/away"):
        source_key("processing/*", "moved/away")
