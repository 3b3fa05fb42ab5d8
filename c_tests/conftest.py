"""Fixtures for all suites."""

import os

import pytest
from left_out import LEFT_OUT
from support import SERIES
from two_hosts import TwoHosts

OLD, NEW = SERIES


@pytest.fixture(params=SERIES, ids=lambda series: series.name)
def mpi(request):
    return request.param


@pytest.fixture(
    params=[OLD.tagged(), NEW.tagged(), NEW.tagged("cm"), pytest.param(OLD.tagged("cm"), marks=pytest.mark.soak)],
    ids=str,
)
def mtl(request):
    return request.param


@pytest.fixture(params=[*SERIES, *(series.tagged() for series in SERIES)], ids=str)
def either(request):
    return request.param


@pytest.fixture(scope="session")
def rig(request):
    with TwoHosts(request.param) as hosts:
        yield hosts


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if any(name in item.name for name in LEFT_OUT)]
    config.hook.pytest_deselected(items=left_out)
    unfit = [item for item in items if (only := item.get_closest_marker("only")) and item.callspec.id not in only.args]
    items[:] = [item for item in items if item not in left_out + unfit]
    for item in items:
        if (quick := item.get_closest_marker("quick")) and item.callspec.id not in quick.args:
            item.add_marker("soak")


def pytest_sessionfinish(session):
    skipped = session.config.pluginmanager.get_plugin("terminalreporter").stats.get("skipped")
    if skipped and os.environ.get("CI"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
