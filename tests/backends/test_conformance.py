"""Every built-in backend passes the suite."""

import pytest

from gemm_router.testing import Conformance, all_cases
from marks import slow_but


class Sampled(Conformance):
    def pytest_generate_tests(self, metafunc):
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", slow_but(self._cases(), *all_cases()[::11]), ids=str)


class TestTorch(Sampled):
    backend = "torch"


@pytest.mark.usefixtures("threaded_kernels")
class TestCpu(Sampled):
    backend = "cpu"
    seed = 1
    random_count = 200
