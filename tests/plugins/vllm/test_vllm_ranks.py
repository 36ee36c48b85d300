"""Two real ranks, which are forked so that they need not import vLLM again."""

import pytest

import gemm_router as gr
from tests.plugins.serving.checkpoints import GPTQ, SCHEMES, save, tensors_of, write, write_gpt_oss
from tests.plugins.serving.checks import check, check_experts, check_gpt_oss, on_two_ranks
from tests.plugins.vllm.layers import as_rank, block_of, load, reload

pytestmark = pytest.mark.vllm

TWO = {"tensor_parallel_size": 2, "distributed_executor_backend": "mp"}
FEW = ("dense", "gptq", "NVFP4")  # are also reloaded, and shared out as whole experts


def test_each_rank_holds_its_part_and_the_parts_add_up(tmp_path):
    """A mixture has every kind of linear layer too, in its attention and shared expert."""
    written = {scheme: write(tmp_path / scheme, scheme, experts=True) for scheme in SCHEMES}
    gpt_oss = {name: write_gpt_oss(tmp_path / name, name) for name in ("mxfp4", "bf16")}
    wider = {"+:.*o_proj": {"group_size": 96}}
    cut = save(tmp_path / "cut", tensors_of("gptq")[0], GPTQ | {"dynamic": wider})

    def one_of_two(rank):
        for scheme, whole in [
            *((name, False) for name in SCHEMES),
            *((name, True) for name in FEW),
        ]:
            print(f"rank {rank}: {scheme}, expert parallelism: {whole}")
            folder, stored, twin = written[scheme]
            model, config = load(folder, enable_expert_parallel=whole, **TWO)
            for seed in (0, 1) if scheme in FEW else (0,):
                if seed:
                    stored, twin = tensors_of(scheme, seed, experts=True)
                    reload(model, config, stored)
                check(model, scheme, stored, twin, rank, 2)
                check_experts(block_of(model, config), scheme, stored, twin, rank, 2, whole)
        for format, (folder, twin) in gpt_oss.items():
            for whole in (False, True):
                block = block_of(*load(folder, enable_expert_parallel=whole, **TWO))
                check_gpt_oss(block, format, twin)
        with pytest.raises(gr.InvalidRequest, match=r"o_proj.* gptq .*128 columns, which cuts"):
            load(cut, **TWO)

    on_two_ranks(one_of_two, lambda rank: as_rank(tmp_path, rank, 2))
