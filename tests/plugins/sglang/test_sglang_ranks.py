"""Two real ranks, which share each expert, or hold whole ones."""

import pytest

from tests.plugins.serving.checkpoints import write, write_gpt_oss
from tests.plugins.serving.checks import check, check_experts, check_gpt_oss, on_two_ranks
from tests.plugins.sglang.layers import as_rank, block_of, load

pytestmark = pytest.mark.sglang

# One for each way in which an entry is cut.
CUT = ["dense", "gptq-act-order", "awq", "fp8-static", "fp8-block", "modelopt-rows"]
CUT += ["modelopt-block", "W4A16_ASYM", "MXFP4", "NVFP4"]


@pytest.mark.parametrize(("whole", "schemes"), [(False, CUT), (True, ["dense", "NVFP4"])])
def test_each_rank_holds_its_part_and_the_parts_add_up(tmp_path, whole, schemes):
    written = {scheme: write(tmp_path / scheme, scheme, experts="older") for scheme in schemes}
    gpt_oss, gpt_oss_twin = write_gpt_oss(tmp_path / "gpt-oss", "mxfp4")

    def one_of_two(rank):
        for scheme, (folder, stored, twin) in written.items():
            print(f"rank {rank}: {scheme}")
            check(model := load(folder), scheme, stored, twin, rank, 2)
            check_experts(block_of(model), scheme, stored, twin, rank, 2, whole)
        check_gpt_oss(block_of(load(gpt_oss)), "mxfp4", gpt_oss_twin)

    options = {"tp_size": 2, "ep_size": 2 if whole else 1}
    on_two_ranks(one_of_two, lambda rank: as_rank(written["dense"][0], rank, **options))
