import pytest

from tests.support.harness import build_peer
from tests.watch.support import QueryPacs, WatchedSite


@pytest.fixture
def pacs(start_server):
    return start_server(QueryPacs())


@pytest.fixture
def make_site(make_harness, tmp_path):
    """Files are ingested without delay. With no `pacs`, the pattern is trusted."""

    def create_site(pacs=None, watch=None, **sections):
        (directory := tmp_path / "share").mkdir()
        entry = {"directory": str(directory), "stable_seconds": 0, "stall_seconds": 0, "trusted": not pacs}
        sections = {"peers": [build_peer(pacs)] if pacs else [], "watch": [entry | (watch or {})]} | sections
        return WatchedSite(make_harness(**sections), directory)

    return create_site


@pytest.fixture
def site(make_site):
    return make_site(watch={"modality": "ivcm"})
