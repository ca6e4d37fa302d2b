"""A MARLAX experiment's folder, and tracers that are closed after the test."""

import pytest

from rollbook.compat.marlax import Tracer


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "experiment"


@pytest.fixture
def new_tracer(log_path):
    def make(path=log_path, **options):
        make.tracers.append(Tracer(path, **options))
        return make.tracers[-1]

    make.tracers = []
    yield make
    for tracer in make.tracers:
        tracer.close()


@pytest.fixture(params=["own folder", "grpc"])
def tracer_url(request, log_path, new_tracer, monkeypatch):
    """Where a tracer records: once with no ROLLBOOK_URL, and once with a server's."""
    url = str(log_path / "rollbook")
    if request.param == "grpc":
        url = request.getfixturevalue("server").url
        monkeypatch.setenv("ROLLBOOK_URL", url)
    yield url
    for tracer in new_tracer.tracers:  # while their server is still there
        tracer.close()
