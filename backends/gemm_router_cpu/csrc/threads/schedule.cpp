// Chooses the block sizes and the split of K that keep every thread busy.
#include "threads/schedule.h"

#include "isa/amx/tuning.h"

namespace gemm {
namespace {

constexpr Index kMinMBlock = 4;          // a tile with fewer rows cannot fill the pipelines
constexpr Index kMinNBlock = 32;         // one run of gates in the blocks32 layout
constexpr Index kMinSplitSteps = 32;     // the shortest slice of K
constexpr Index kWaveFloats = 4 << 20;   // of packed x, which bounds the scratch for any M
constexpr Index kWaveColumns = 1 << 30;  // over all m-blocks, so that 32 bits count a wave's tasks

// A thread's share of a wave's packed x, which is then still in cache when it is multiplied.
constexpr Index kCachedFloats = 256 << 10;

// The cost model.
constexpr double kParallelWork = 1 << 18;  // multiply-adds that repay waking the other threads
constexpr Index kReadRows = 3;             // reading the weight costs about this many rows of x
constexpr Index kReduceSteps = 8;          // adding up a slice costs about this many k-steps

// Whether the busiest thread has at most an eighth more to do than the average one.
bool balanced(Index tasks, Index threads) { return round_up(tasks, threads) * 8 <= tasks * 9; }

}  // namespace

Schedule make_schedule(const Params& p, const Operands& o, int threads) {
  // The matrices of a batched GEMM all have the same rows, so one stands for all. In a grouped GEMM
  // each is counted, and those with no rows cost nothing.
  const Index distinct = p.grouped ? p.batch : 1, copies = p.grouped ? 1 : p.batch;
  Index most_rows = 1, weighted_rows = 0;
  for (Index b = 0; b < distinct; ++b) {
    const Index rows = rows_of(p, o, b).count;
    most_rows = std::max(most_rows, rows);
    weighted_rows += rows ? copies * (rows + kReadRows) : 0;
  }
  Schedule s{};
  // Use one thread or all of them, since libgomp ends the threads that a smaller team leaves out.
  s.threads = double(weighted_rows) * double(p.n) * double(p.k) < kParallelWork ? 1 : threads;

  const Index per_output = p.gating == Gating::kNone ? 1 : 2;
  // K is padded to the widest register.
  const Index padded_k = round_up(p.k_steps() * kKStep, p.amx ? 2 * kPanel : kPanel);
  Index cuts = ceil_div(most_rows, p.max_m_block), m_blocks;
  auto cut_rows = [&] {
    s.m_block = ceil_div(most_rows, cuts);
    m_blocks = 0;
    for (Index b = 0; b < distinct; ++b)
      if (const Index rows = rows_of(p, o, b).count) m_blocks += copies * ceil_div(rows, s.m_block);
    // Groups differ in size, so they need long waves to even out.
    const Index floats = s.m_block * padded_k;
    const Index cached =
        p.grouped ? m_blocks : s.threads * std::max<Index>(1, kCachedFloats / floats);
    const Index fit = std::max<Index>(
        1, std::min({cached, kWaveFloats / floats, kWaveColumns / p.out_columns()}));
    s.m_blocks_per_wave = m_blocks <= fit ? std::max<Index>(1, m_blocks)
                                          : ceil_div(m_blocks, ceil_div(m_blocks, fit));
  };
  auto tasks = [&] { return s.m_blocks_per_wave * ceil_div(p.out_columns(), s.n_block); };

  // There are three ways to make more tasks. Narrower n-blocks are nearly free, so they come first.
  // Smaller m-blocks read the weight more often, and slices of K need a reduction.
  cut_rows();
  // AMX would stall on x that comes from beyond L2, unless each k-block of it serves many columns.
  const bool wide = p.amx && amx_x_exceeds_l2(p, s.m_block);
  s.n_block = (wide ? kWideNBlock : kNBlock) / per_output;
  while (s.n_block > kNBlock / per_output &&
         round_up(p.out_columns(), s.n_block) * 8 > p.out_columns() * 9)
    s.n_block /= 2;  // or the last n-block would be far smaller than the rest
  // Small tasks let threads of unequal speed finish together. With few rows or with AMX, though, a
  // task is over so soon that its set-up counts. Int4Gemv's have the least.
  const bool light =
      s.m_block <= 8 && p.weight == WeightType::kInt4 && p.act_quant && p.group_size == 32;
  const Index tasks_per_thread = light ? 8 : s.m_block <= 8 || p.amx ? 4 : 12;
  while (s.n_block > kMinNBlock && (s.n_block / 2 >= p.out_columns() ||
                                    (s.threads > 1 && tasks() < tasks_per_thread * s.threads)))
    s.n_block /= 2;
  // For long runs, slices of K come before narrower n-blocks.
  if (p.transposed() && !p.invariant && s.m_block <= kLongRunRows &&
      p.out_columns() > 2 * kNBlock) {
    const Index slices = std::max<Index>(1, p.splits ? p.splits : p.k_steps() / kMinSplitSteps);
    const Index blocks = std::max(ceil_div(p.out_columns(), kMaxNBlock / per_output),
                                  ceil_div(s.threads, s.m_blocks_per_wave * slices));
    s.n_block = round_up(ceil_div(p.out_columns(), blocks), kMinNBlock);
  }

  // Try more cuts of M and of K until the tasks are balanced, and keep the combination that leaves
  // the busiest thread the least to do.
  const bool may_split = !p.splits && !p.invariant;
  const Index least_splits = p.invariant ? 1 : std::max<Index>(p.splits, 1);
  auto slice = [&](Index splits) { return round_up(ceil_div(p.k_steps(), splits), kAlignSteps); };
  Schedule best = s;
  double least = HUGE_VAL;
  for (;; ++cuts, cut_rows()) {
    for (Index splits = least_splits;; ++splits) {
      s.split_steps = slice(splits), s.splits = ceil_div(p.k_steps(), s.split_steps);
      const double busiest =
          double(ceil_div(tasks() * s.splits, s.threads)) *
          double(ceil_div(m_blocks, s.m_blocks_per_wave) * (s.m_block + kReadRows)) *
          double(std::min(s.split_steps, p.k_steps()) + (s.splits > 1) * kReduceSteps);
      if (busiest < least) least = busiest, best = s;
      if (!may_split || balanced(tasks() * s.splits, s.threads) ||
          p.k_steps() / (splits + 1) < kMinSplitSteps)
        break;
    }
    if (balanced(tasks(), s.threads) || most_rows / (cuts + 1) < kMinMBlock) break;
  }
  s = best;
  s.n_blocks = ceil_div(p.out_columns(), s.n_block);

  // The up half of a packed weight may start inside a panel, and then spills into one more tile.
  const bool spills = p.packed() && p.gating == Gating::kHalves && p.n / 2 % kPanel;
  s.sum_pitch = s.n_block * per_output + kPanel + (spills ? kMaxTileColumns : 0);
  s.task_floats = s.m_block * s.sum_pitch;
  s.task_buffers = s.splits > 1 ? tasks() * s.splits : s.threads;
  s.x_floats = s.m_block * (p.allows_outliers() ? round_up(padded_k / 2 + p.outlier_words(), kPanel)
                                                : padded_k);
  if (amx_swaps(p, s.m_block))
    s.x_floats = std::max(s.x_floats, kPanel * padded_k / 2);  // it packs sixteen rows at least
  s.x_stat_floats = info_of(p.weight).has(WeightInfo::kNeedsXStats) || p.allows_int16()
                        ? round_up(3 * s.m_block * ceil_div(p.k, 32), kPanel)
                        : 0;
  if (p.weight == WeightType::kBlockwise)  // three for each group, which has 16 values or more
    s.x_stat_floats = round_up(3 * s.m_block * padded_k / 16, kPanel);
  s.thread_floats =
      std::max(p.act_quant ? padded_k : 0, p.act_order ? 2 * p.groups * kMaxTileColumns : 0);
  s.scratch_bytes = s.threads * kCacheLine +
                    s.m_blocks_per_wave * (kMBlockBytes + 4 * (s.x_floats + s.x_stat_floats)) +
                    4 * (s.task_buffers * s.task_floats + s.threads * s.thread_floats);
  return s;
}

}  // namespace gemm
