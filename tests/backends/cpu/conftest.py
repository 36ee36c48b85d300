import pytest
import torch


@pytest.fixture(autouse=True)
def two_threads():
    """The other tests have one, which would leave the kernels' division of work untried."""
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)
