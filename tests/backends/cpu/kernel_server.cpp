// Runs the kernels for a process of another architecture. torch does not import under qemu, so
// test_cpu_neon.py sends each call here, with all the memory that it may touch.
//
// The first line of output has the sizes of Params and Operands, and the instruction sets that this
// CPU has. Calls then go to the fastest of those. Each is a Request and its memory, and the answer
// is the part of that memory which holds the output.
#include <cstddef>
#include <cstdio>
#include <cstdlib>

#include "isa/entry.h"

using namespace gemm;

struct Request {
  Index threads, bytes, answer_start, answer_bytes;
  Params params;
  Operands operands;  // whose addresses count from the start of the memory, or are null
};

static char* allocate(Index bytes) {
  return static_cast<char*>(std::aligned_alloc(kCacheLine, round_up(bytes, kCacheLine)));
}

int main() {
  const Isa* best = nullptr;
  std::printf("%zu %zu", sizeof(Params), sizeof(Operands));
  for (const Isa* isa : kIsas) {
    if (!isa->supported()) continue;
    std::printf(" %s", isa->name);
    best = best ? best : isa;
  }
  std::printf("\n");

  for (Request call; !std::fflush(stdout) && std::fread(&call, sizeof call, 1, stdin);) {
    char* memory = allocate(call.bytes);
    if (!std::fread(memory, call.bytes, 1, stdin)) return 1;
    char* addresses[offsetof(Operands, alpha) / sizeof(char*)];
    std::memcpy(addresses, &call.operands, sizeof addresses);
    for (char*& at : addresses) at = at ? memory + reinterpret_cast<std::uintptr_t>(at) : nullptr;
    std::memcpy(&call.operands, addresses, sizeof addresses);

    call.params.max_m_block = best->max_m_block;
    const Schedule schedule = make_schedule(call.params, call.operands, int(call.threads));
    char* scratch = allocate(schedule.scratch_bytes);
    std::memset(scratch, 0xff, schedule.scratch_bytes);  // NaNs, for a kernel that reads them
    best->run(call.params, call.operands, schedule, scratch);
    std::fwrite(memory + call.answer_start, call.answer_bytes, 1, stdout);
    std::free(scratch), std::free(memory);
  }
}
