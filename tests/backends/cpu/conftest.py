import pytest


@pytest.fixture(autouse=True)
def two_threads(threads):
    """The other tests have one, which would leave the kernels' division of work untried."""
    threads(2)
