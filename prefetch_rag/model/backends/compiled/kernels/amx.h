// Intel's matrix unit: eight registers of 16 rows by 64 bytes. A product takes 16 rows of 32 bf16
// on its left, and on its right 16 rows that each hold a pair of terms for 16 columns.
#pragma once
#include "vectors.h"

#define AMX_ROWS 16
#define AMX_TERMS 32

// Spelled out, because gcc's intrinsics do not say that they touch memory.
#define AMX_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((long)(stride)) : "memory")
#define AMX_STORE(tile, to, stride)                                                     \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((long)(stride)) \
                     : "memory")
#define AMX_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile ::)
#define AMX_ADD_PRODUCT(sums, left, right) \
    __asm__ volatile("tdpbf16ps %%tmm" #right ", %%tmm" #left ", %%tmm" #sums ::)

// torch configures the same registers for its own work, so every use begins with this.
INLINE void amx_begin(void) {
    static const struct {
        _Alignas(64) uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
    } whole = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" ::"m"(whole));
}

INLINE void amx_end(void) { __asm__ volatile("tilerelease"); }

// The lanes of `first`, and then those of `second`.
INLINE vec as_bf16(vec first, vec second) { return (vec)_mm512_cvtne2ps_pbh(second, first); }

// Lane i holds the 16-bit values `from + i` and `other + i`. Those from 32 on are of `second`.
INLINE vec pair_up(vec first, vec second, int from, int other) {
    const ivec lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    ivec indices = (lanes + from) | (lanes + other) << 16;
    return (vec)_mm512_permutex2var_epi16((__m512i)first, (__m512i)indices, (__m512i)second);
}
