// Chooses the instruction sets for which Highway compiles the kernels. Include it before
// hwy/foreach_target.h.
#pragma once

// These sets would give the kernels nothing that a similar, enabled set does not.
#ifndef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_AVX3_DL | HWY_AVX3_SPR | HWY_AVX10_2)
#endif
