"""Fixtures for all suites."""

import os

import pytest
from support import SERIES


@pytest.fixture(params=SERIES, ids=lambda series: series.name)
def mpi(request):
    return request.param


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and os.environ.get("CI"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
