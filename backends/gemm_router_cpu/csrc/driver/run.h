// The outer loops of a call, on every thread. Which thread takes a task never changes the result.
#pragma once

#include <cfenv>

#include "driver/choose_method.h"
#include "epilogue/epilogue.h"
#include "pack/act_quant.h"
#include "pack/m_tiles.h"
#include "threads/parallel.h"
#include "threads/schedule.h"
#include "threads/work_queue.h"

GEMM_ISA_BEGIN

static_assert(sizeof(MBlock) == kMBlockBytes && kTileColumns <= kMaxTileColumns);

constexpr Index kParallelPackValues = 8192;  // packing less x than this is not worth a barrier

// Decoding 8-bit floats needs subnormal floats, which torch.set_flush_denormal turns off.
class KeepSubnormals {
 public:
  explicit KeepSubnormals(bool needed) {
    static const volatile float kSubnormal = 0x1p-127f;
    changed_ =
        needed && kSubnormal * 2 == 0 && !std::fegetenv(&saved_) && !std::fesetenv(FE_DFL_ENV);
  }
  ~KeepSubnormals() {
    if (changed_) std::fesetenv(&saved_);
  }

 private:
  std::fenv_t saved_;
  bool changed_;
};

// Collects m-blocks until a wave is full, and then packs them and runs their tasks.
class Wave {
 public:
  Wave(const Params& p, const Operands& o, const Schedule& s, char* scratch)
      : p_(p),
        o_(o),
        s_(s),
        queue_memory_(scratch),
        m_blocks_(reinterpret_cast<MBlock*>(scratch + s.threads * kCacheLine)),
        x_(reinterpret_cast<float*>(m_blocks_ + s.m_blocks_per_wave)),
        sums_(x_ + s.m_blocks_per_wave * (s.x_floats + s.x_stat_floats)),
        thread_scratch_(sums_ + s.task_buffers * s.task_floats) {}

  void add(Index batch, Index first_row, int rows) {
    float* x = x_ + count_ * (s_.x_floats + s_.x_stat_floats);
    MBlock& block = m_blocks_[count_++];
    block = {batch, first_row, rows, nullptr, reinterpret_cast<std::uint32_t*>(x), x + s_.x_floats};
    block.method = choose_method(p_, o_, block);
    rows_ += rows, m_tiles_ += ceil_div(rows, block.method->pack_rows);
    if (count_ == s_.m_blocks_per_wave) run();
  }

  void run() {
    if (!count_) return;
    const bool serial_pack = s_.threads == 1 || m_tiles_ == 1 || rows_ * p_.k < kParallelPackValues;
    const WorkQueue queue(queue_memory_, s_.threads, count_ * s_.n_blocks * s_.splits);
    if (serial_pack) pack_x(0, 1);
    parallel(s_.threads, [&](const Team& team) {
      if (!serial_pack) {
        pack_x(team.thread, team.size);
        team.barrier();
      }
      multiply(queue, team.thread);
      if (s_.splits > 1) {
        team.barrier();
        reduce(team.thread, team.size);
      }
    });
    count_ = rows_ = m_tiles_ = 0;
  }

 private:
  // Each thread packs whole m-tiles. Their rows are interleaved, so two threads in one m-tile would
  // contend for every cache line.
  void pack_x(int thread, int team) const {
    const Index from = m_tiles_ * thread / team, to = m_tiles_ * (thread + 1) / team;
    Index seen = 0;
    for (const MBlock* block = m_blocks_; seen < to; ++block) {
      const MTiles tiles(block->rows, block->method->pack_rows);
      auto first_row = [&](Index tile) {
        return tiles.first_row(int(std::clamp<Index>(tile - seen, 0, tiles.count)));
      };
      for (int r = first_row(from); r < first_row(to); ++r) pack_row(*block, r, thread);
      seen += tiles.count;
    }
  }

  void pack_row(const MBlock& block, int r, int thread) const {
    Row row = block.row(p_, o_, r);
    if (p_.act_quant && !block.method->quantizes_x) {
      const char* scale =
          o_.input_scale ? o_.input_scale + 4 * block.batch * p_.input_scale_stride : nullptr;
      float* rounded = thread_scratch_ + thread * s_.thread_floats;
      fake_quantize_row(p_.act_quant, row, p_.k, scale, rounded);
      row = {reinterpret_cast<const char*>(rounded), FloatType::kF32};
    }
    block.method->pack_x(p_, row, block, r);
  }

  void multiply(const WorkQueue& queue, int thread) const {
    const KeepSubnormals guard(info_of(p_.weight).has(WeightInfo::kNeedsSubnormals) ||
                               bytes_of(p_.scale) == 1);
    for (Index task; (task = queue.next(thread)) >= 0;) run_task(task, thread);
  }

  // Tasks are numbered by m-block, then by n-block, and then by slice of K.
  void run_task(Index index, int thread) const {
    const Index output = index / s_.splits, step = index % s_.splits * s_.split_steps;
    const MBlock& m_block = m_blocks_[output / s_.n_blocks];
    const NBlock n_block(p_, s_, output % s_.n_blocks);
    const Index first = first_out_row(m_block) * p_.out_columns() + n_block.out_column;
    const Task task = {m_block,
                       n_block,
                       step,
                       std::min(s_.split_steps, p_.k_steps() - step),
                       sums_ + (s_.splits > 1 ? index : thread) * s_.task_floats,
                       s_.sum_pitch,
                       thread_scratch_ + thread * s_.thread_floats,
                       Address(o_.out) + first * bytes_of(p_.out)};
    std::memset(task.sums, 0, 4 * task.m_block.rows * s_.sum_pitch);
    task.m_block.method->multiply(p_, o_, task);
    if (s_.splits == 1) write(task.m_block, task.n_block, task.sums);
  }

  // Adds up the slices of K, always in the same order.
  void reduce(int thread, int team) const {
    for (Index output = thread; output < count_ * s_.n_blocks; output += team) {
      const MBlock& block = m_blocks_[output / s_.n_blocks];
      float* sums = sums_ + output * s_.splits * s_.task_floats;
      for (Index split = 1; split < s_.splits; ++split)
        for (Index i = 0; i < block.rows * s_.sum_pitch; i += kLanes)
          store(sums + i, load<F>(sums + i) + load<F>(sums + split * s_.task_floats + i));
      write(block, NBlock(p_, s_, output % s_.n_blocks), sums);
    }
  }

  Index first_out_row(const MBlock& block) const {
    return (p_.grouped ? 0 : block.batch * p_.m) + block.first_row;
  }

  void write(const MBlock& block, const NBlock& n_block, float* sums) const {
    epilogue(p_, o_, n_block, block.batch, first_out_row(block), block.rows, sums, s_.sum_pitch);
  }

  const Params& p_;
  const Operands& o_;
  const Schedule& s_;
  // The parts of the scratch, in order.
  char* const queue_memory_;
  MBlock* const m_blocks_;
  float *const x_, *const sums_, *const thread_scratch_;
  Index count_ = 0, rows_ = 0, m_tiles_ = 0;
};

void run(const Params& p, const Operands& o, const Schedule& s, char* scratch) {
  Wave wave(p, o, s, scratch);
  Rows rows = {};
  for (Index batch = 0; batch < p.batch; ++batch) {
    rows = rows_of(p, o, batch);
    for (Index done = 0; done < rows.count; done += s.m_block)
      wave.add(batch, rows.first + done, int(std::min(s.m_block, rows.count - done)));
  }
  wave.run();
  // Rows past the last offset belong to no matrix, and come out as zeros.
  const Index end = rows.first + rows.count, row_bytes = p.out_columns() * bytes_of(p.out);
  if (end < p.m) std::memset(o.out + end * row_bytes, 0, (p.m - end) * row_bytes);
}

GEMM_ISA_END
