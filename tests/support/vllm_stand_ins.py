"""vLLM's wheel has no CPU extension. These replace the native ops that greedy decoding needs.

The scheduler, loaders, layers and compilation are all vLLM's. Without the plugin, its linear layers
call `F.linear`, and its experts the loop here.
"""

import gc
import itertools

import torch
import torch.nn.functional as F


def spans(places, query_starts):
    """Each request's place in the runner's tables, and the range of its tokens in the batch."""
    ranges = itertools.starmap(slice, itertools.pairwise(query_starts.tolist()))
    return zip(places.tolist(), ranges, strict=False)


def gather_block_table(table, output, places, counts, _):
    for row, place in enumerate(places.tolist()):
        output[row, : counts[place]] = table[place, : counts[place]]


def compute_slot_mapping(table, slots, places, query_starts, positions, size, enabled, padding):
    slots.fill_(padding)
    for place, span in spans(places, query_starts) if enabled else ():
        slots[span] = table[place][positions[span] // size] * size + positions[span] % size


def prepare_prefill_inputs(inputs, _, places, query_starts, tokens, prompt_lengths, computed):
    for place, span in spans(places, query_starts):
        if computed[place] < prompt_lengths[place]:
            inputs[span] = tokens[place, computed[place] :][: span.stop - span.start]


def prepare_pos_seq_lens(places, query_starts, computed, positions, lengths):
    lengths.zero_()
    for row, (place, span) in enumerate(spans(places, query_starts)):
        lengths[row] = computed[place] + span.stop - span.start
        positions[span] = torch.arange(computed[place], lengths[row])


def combine_sampled_and_draft_tokens(inputs, places, last, query_starts, lengths, prompts, *_):
    """There are no drafts. Returns where each request's logits are."""
    for row, (place, span) in enumerate(spans(places, query_starts)):
        if lengths[row] > prompts[place]:
            inputs[span.stop - 1] = last[place].item()
    return query_starts[1 : len(places) + 1].long() - 1


def post_update(places, computed, last, _, sampled, counts, rejected, query_starts, tokens, totals):
    for row, (place, span) in enumerate(spans(places, query_starts)):
        if counts[row]:
            last[place] = tokens[place, totals[place]] = sampled[row, 0]
            totals[place] += 1
        computed[place] += span.stop - span.start - rejected[row]


def swiglu_experts(output, x, gate_up, down, first, second, scores, ids, activation, *_):
    assert (activation, first, second) == ("silu", None, None)
    total = torch.zeros(output.shape)
    for expert in ids.unique().tolist():
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        gates, ups = F.linear(x[rows], gate_up[expert]).chunk(2, -1)
        total[rows] += scores[rows, slots, None] * F.linear(F.silu(gates) * ups, down[expert])
    output.copy_(total)


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is `[blocks, heads, block size, head size]`, and a negative slot is padding."""
    for token, slot in enumerate(slots.tolist()):
        if slot >= 0:
            block, offset = divmod(slot, key_cache.shape[2])
            key_cache[block, :, offset], value_cache[block, :, offset] = key[token], value[token]


def attention(*, query, key_cache, value_cache, output, block_table, scale, **batch):
    block_size, sharing = key_cache.shape[2], query.shape[1] // key_cache.shape[1]
    spans = itertools.pairwise(batch["query_start_loc"].tolist())
    for blocks, length, (start, stop) in zip(block_table, batch["seq_lens"], spans, strict=False):
        seen = torch.arange(length)
        keys, values = (
            cache[blocks[seen // block_size], :, seen % block_size].repeat_interleave(sharing, 1)
            for cache in (key_cache, value_cache)
        )
        scores = scale * torch.einsum("qhd,khd->hqk", query[start:stop].float(), keys.float())
        scores.masked_fill_(seen > seen[start - stop :, None], -torch.inf)
        output[start:stop] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values.float())


def install(patch):
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # On x86 vLLM wants a Triton for CPUs, which PyPI lacks. On other CPUs its runner needs none.
    patch.setattr(CpuPlatform, "get_cpu_architecture", lambda *_: CpuArchEnum.OTHER)
    import vllm.v1.worker.cpu_worker  # noqa: F401  It adapts torch.accelerator to the CPU.
    from vllm import ModelRegistry
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.models import gpt_oss, granitemoe, qwen3_moe, transformers
    from vllm.v1.attention.backends.cpu_attn import ops
    from vllm.v1.worker.cpu.input_batch import ops as runner_ops

    for op in (
        gather_block_table,
        compute_slot_mapping,
        prepare_prefill_inputs,
        prepare_pos_seq_lens,
        combine_sampled_and_draft_tokens,
        post_update,
    ):
        patch.setattr(runner_ops, f"{op.__name__}_cpu", op)
    for owner, name, value in (
        (torch.ops._C, "init_cpu_memory_env", lambda *_: None),
        # Only the warm-up samples, biases logits or scores a prompt, and it drops the result.
        (runner_ops, "get_prompt_logprobs_token_ids_cpu", lambda n, *_: torch.zeros(n).long()),
        (runner_ops, "gumbel_sample_cpu", lambda logits, *_: logits.argmax(-1)),
        (runner_ops, "apply_logit_bias_cpu", lambda *_: None),
        (ops, "cpu_attn_get_scheduler_metadata", lambda **_: None),
        (ops, "cpu_attn_reshape_and_cache", write_cache),
        (ops, "cpu_attention_with_kv_cache", attention),
        (utils, "check_cpu_sgl_kernel", lambda *_: False),
        (cpu_moe, "cpu_prepack_moe_weight", lambda weight, _: weight),
        (cpu_moe, "cpu_fused_moe", swiglu_experts),
    ):
        patch.setattr(owner, name, value, raising=False)
    # Otherwise vLLM imports itself again, in a subprocess, to inspect the class.
    for name, model in {
        "LlamaForCausalLM": transformers.TransformersForCausalLM,
        "Qwen2MoeForCausalLM": transformers.TransformersMoEForCausalLM,
        "Qwen3MoeForCausalLM": qwen3_moe.Qwen3MoeForCausalLM,
        "GptOssForCausalLM": gpt_oss.GptOssForCausalLM,
        "GraniteMoeForCausalLM": granitemoe.GraniteMoeForCausalLM,
    }.items():
        ModelRegistry.register_model(name, model)
        ModelRegistry.register_model(model.__name__, model)
    gc.freeze()  # vLLM collects garbage at each load, which is slow with all that it imports
