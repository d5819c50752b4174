// Dot products of bytes. Each lane holds a *quad*: one output's weights for four inputs. The sums are exact.
#pragma once
#include "common.h"

// `dot` multiplies `count` vectors of quads, 4 or 8, by as many quads of x, which are within 127 of 0. If the weights
// need 8 `bits`, they are signed where SIGNED_BYTES says so. `translate` gives a table's entry for each byte below 16.
#ifdef __x86_64__
#if LANES == 16
#define WIDE(name) _mm512_##name
typedef __m512i Wide;
INLINE Wide repeat_table(const void *table) { return _mm512_broadcast_i32x4(_mm_loadu_si128(table)); }
INLINE Wide times_sign(Wide x, Wide of) { return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(of), (Wide){0}, x); }
#else
#define WIDE(name) _mm256_##name
typedef __m256i Wide;
INLINE Wide repeat_table(const void *table) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(table)); }
INLINE Wide times_sign(Wide x, Wide of) { return _mm256_sign_epi8(x, of); }
#endif

INLINE Ints translate(const void *table, Ints codes) { return (Ints)WIDE(shuffle_epi8)(repeat_table(table), (Wide)codes); }

#if defined(__AVX512VNNI__) || (LANES == 8 && defined(__AVXVNNI__))
#define SIGNED_BYTES 0
#if LANES == 16
#define ADD_QUADS _mm512_dpbusd_epi32
#else
#define ADD_QUADS _mm256_dpbusd_avx_epi32
#endif
INLINE Ints dot(const Ints *weights, const int32_t *x, int count, int bits) {
    Wide sums = {0};
    UNROLLED for (int at = 0; at < count; at++) sums = ADD_QUADS(sums, (Wide)weights[at], WIDE(set1_epi32)(x[at]));
    return (Ints)sums;
}
#else
#define SIGNED_BYTES 1
// Pairs of products are summed in int16 for as long as they fit. One factor must be unsigned, and even a single pair
// fits only if it is at most 128, so weights of 8 bits hand their signs to x.
INLINE Ints dot(const Ints *weights, const int32_t *x, int count, int bits) {
    const int run = bits == 8 ? 1 : MIN(128 >> bits, count);
    Ints sums = {0};
    UNROLLED for (int first = 0; first < count; first += run) {
        Wide pairs = {0};
        UNROLLED for (int at = first; at < first + run; at++) {
            Wide some = (Wide)weights[at], quad = WIDE(set1_epi32)(x[at]);
            if (bits == 8) quad = times_sign(quad, some), some = WIDE(abs_epi8)(some);
            pairs = WIDE(add_epi16)(pairs, WIDE(maddubs_epi16)(some, quad));
        }
        sums += (Ints)WIDE(madd_epi16)(pairs, WIDE(set1_epi16)(1));
    }
    return sums;
}
#endif

#else
#define SIGNED_BYTES 1
INLINE Ints translate(const void *table, Ints codes) { return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }

#ifdef __ARM_FEATURE_DOTPROD
#define ADD_QUADS vdotq_laneq_s32
#else
#define ADD_QUADS(sums, weights, x, lane) add_quads(sums, weights, (int8x16_t)vdupq_laneq_s32((int32x4_t)x, lane))
INLINE int32x4_t add_quads(int32x4_t sums, int8x16_t a, int8x16_t b) {
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}
#endif
INLINE Ints dot(const Ints *weights, const int32_t *x, int count, int bits) {
    int32x4_t sums = {0};
    UNROLLED for (int at = 0; at < count; at += 4) {
        int8x16_t quads = (int8x16_t)vld1q_s32(x + at);
        sums = ADD_QUADS(sums, (int8x16_t)weights[at], quads, 0);
        sums = ADD_QUADS(sums, (int8x16_t)weights[at + 1], quads, 1);
        sums = ADD_QUADS(sums, (int8x16_t)weights[at + 2], quads, 2);
        sums = ADD_QUADS(sums, (int8x16_t)weights[at + 3], quads, 3);
    }
    return (Ints)sums;
}
#endif
