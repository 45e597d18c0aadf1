import pytest
from hypothesis import settings

from tests.support.paths import CHECKOUT
from tests.support.system import disable_mps, skip_or_fail

pytest_plugins = ["tests.support.edge_cases", "tests.support.command_line"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
disable_mps()

# Node id prefixes of the tests that use the same expensive resource, which every worker would otherwise start.
WORKER_GROUPS = {
    "fork_server": (
        "tests/components/hub/",
        "tests/examples/test_docs.py",
        "tests/jobs/test_process_group.py",
        "tests/jobs/test_resume.py::test_killed_runs",
    ),
    "browser": ("tests/ui/browser/",),
}


def find_worker_group(item):
    return next((name for name, prefixes in WORKER_GROUPS.items() if item.nodeid.startswith(prefixes)), None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For `--dist loadgroup`: the worker groups take longest and start first. Every other file is one group."""
    items.sort(key=lambda item: find_worker_group(item) is None)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(find_worker_group(item) or item.nodeid.partition("::")[0]))


@pytest.fixture(scope="session")
def shared():
    """The directory of third-party footage and reference data beside the checkout."""
    directory = CHECKOUT.parent / "shared"
    if not directory.is_dir():
        skip_or_fail("needs ../shared")
    return directory
