// The vector operations that an instruction set must supply, in its folder's ops.h.
#pragma once

#include "isa/config.h"
#include "isa/vector.h"

#include GEMM_ISA_HEADER(ops.h)

GEMM_ISA_BEGIN

GEMM_INLINE F fma(F a, F b, F c);           // a * b + c
GEMM_INLINE F accumulate(F a, F b, F sum);  // the same, for a microkernel's inner loop
GEMM_INLINE float sum_lanes(F value);
GEMM_INLINE I largest_lane(I value);  // returns it in every lane

// These convert kLanes narrow values. An integer store keeps the low bits of each lane.
GEMM_INLINE F load_f16(const void* from);
GEMM_INLINE F load_bf16(const void* from);
GEMM_INLINE U load_u8(const void* from);
GEMM_INLINE void store_f16(void* to, F value);
GEMM_INLINE void store_u16(void* to, U value);
GEMM_INLINE void store_u8(void* to, U value);

// Converts the f16 in the low (0) or high (1) half of each word.
GEMM_INLINE F f16_half(U words, int half);

// Moves one byte of each word to the top, and clears the rest.
GEMM_INLINE U byte_on_top(U words, int byte);

// Replaces each byte, which must be under 16, by that entry of the table.
GEMM_INLINE U lookup_u8(const std::int8_t (&table)[16], U index);

// Reads kLanes rows of kLanes words. Lane r of out[j] is word j of row r.
GEMM_INLINE void transpose(const char* from, Index pitch, U out[kLanes]);

// Sums each lane's four products of values from 0 to 63 and signed bytes. If the instruction set
// sets kInt8DotHas16BitSums, a lane holds a 16-bit sum for each half, which may wrap around.
// `widen_sums` adds the two into 32 bits.
GEMM_INLINE I dot_int8(U nibbles, U bytes);
GEMM_INLINE I dot_int8(U nibbles, U bytes, I sum);
GEMM_INLINE I widen_sums(I sum);

// Whether this core has enough vector units for decoding to hide behind the multiply-adds.
inline bool has_fast_decode();

#ifdef GEMM_HAS_F32_LOOKUP
// Each lane picks one of the table's 16 by its low four bits.
GEMM_INLINE F lookup_f32(F table, U index);
#endif

#ifdef GEMM_HAS_INT16_DOT
// Sums each lane's two products of signed 16-bit values.
GEMM_INLINE I dot_int16(U a, U b);
GEMM_INLINE I dot_int16(U a, U b, I sum);

// Stores the lanes as signed 16-bit values, with each eight of them in the given order.
GEMM_INLINE void store_i16(void* to, I value, const int (&order)[kKStep]);

GEMM_INLINE I truncate(F value);
GEMM_INLINE unsigned lane_bits(I mask);  // returns one bit for each lane
#endif

// GEMM_HAS_BYTE_DOT says that dot_int8 takes any bytes for `nibbles`. kByteDotBias is then 128 if
// it reads them as unsigned, and 0 if as signed.
//
// GEMM_HAS_BF16_DOT needs the further operations in neonbf16/ops.h, or with GEMM_HAS_F32_LOOKUP
// those in avx512/ops.h. GEMM_HAS_AMX needs those in amx/ops.h. The last two are for sixteen lanes.

GEMM_ISA_END
