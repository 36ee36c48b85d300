// How one call divides into tasks, and how much scratch memory they need.
#pragma once

#include "common/params.h"

namespace gemm {

// The rows of x are cut into m-blocks (BLIS's MC) and the output's columns into n-blocks (NC). A
// task is one m-block by one n-block by one slice of K. The m-blocks run in waves, each of as many
// as the scratch and the caches can hold packed.
struct Schedule {
  int threads;
  Index m_block, m_blocks_per_wave;
  Index n_block, n_blocks;
  Index split_steps, splits;

  Index sum_pitch;                  // floats in a row of a task's sums
  Index x_floats, x_stat_floats;    // for each m-block: its packed x, and that x's scales and sums
  Index task_floats, task_buffers;  // the size and number of the buffers of sums
  Index thread_floats;              // each thread's own scratch
  Index scratch_bytes;
};

// The usual width of an n-block, AMX's wide one, and the widest, in columns of the product.
constexpr int kNBlock = 128, kWideNBlock = 512, kMaxNBlock = 2048;

// Up to this many rows, a transposed weight's time is all in reading it. Each value of K is on
// another page, so a task takes many columns, and reads a few long runs side by side.
constexpr int kLongRunRows = 3;

// The driver checks these two against each instruction set's types.
constexpr int kMaxTileColumns = 32;
constexpr int kMBlockBytes = 64;  // sizeof(MBlock)

Schedule make_schedule(const Params& params, const Operands& operands, int threads);

}  // namespace gemm
