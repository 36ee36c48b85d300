// The operations of isa/ops.h are NEON's, where GEMM_HAS_SDOT changes one.
#pragma once

#include "isa/neon/ops.h"
