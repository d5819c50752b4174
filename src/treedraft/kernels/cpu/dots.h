// Dot products of bytes. Each lane holds a *quad*: one output's weights for four inputs. The sums are exact.
#pragma once
#include "common.h"

// `add_dots` multiplies four quads of each of two streams by four of x, which are within 127 of 0. Weights that need 8
// `bits` are signed where SIGNED_BYTES says so. Sums take at most two such steps, and are then read by `finish_dots`.
// `translate` gives a table's entry for each byte below 16. `narrow` stores 32 small integers as bytes.
#ifdef __x86_64__
#if LANES == 16
#define WIDE(name) _mm512_##name
typedef __m512i Wide;
INLINE Wide repeat_table(const void *table) { return _mm512_broadcast_i32x4(_mm_loadu_si128(table)); }
INLINE Wide times_sign(Wide x, Wide of) { return _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(of), (Wide){0}, x); }
INLINE void narrow(void *to, const Ints x[2]) {
    UNROLLED for (int at = 0; at < 2; at++) _mm_storeu_si128((__m128i *)to + at, _mm512_cvtsepi32_epi8((Wide)x[at]));
}
#else
#define WIDE(name) _mm256_##name
typedef __m256i Wide;
INLINE Wide repeat_table(const void *table) { return _mm256_broadcastsi128_si256(_mm_loadu_si128(table)); }
INLINE Wide times_sign(Wide x, Wide of) { return _mm256_sign_epi8(x, of); }
INLINE void narrow(void *to, const Ints x[4]) {
    Wide low = _mm256_packs_epi32((Wide)x[0], (Wide)x[1]), high = _mm256_packs_epi32((Wide)x[2], (Wide)x[3]);
    Ints order = {0, 4, 1, 5, 2, 6, 3, 7};  // packing keeps to each half
    _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(low, high), (Wide)order));
}
#endif

INLINE Ints translate(const void *table, Ints x) { return (Ints)WIDE(shuffle_epi8)(repeat_table(table), (Wide)x); }

#if defined(__AVX512VNNI__) || (LANES == 8 && defined(__AVXVNNI__))
#define SIGNED_BYTES 0
#if LANES == 16
#define ADD_QUADS _mm512_dpbusd_epi32
#else
#define ADD_QUADS _mm256_dpbusd_avx_epi32
#endif
INLINE void add_dots(Ints sums[2], Ints weights[2][4], const int32_t *x, int bits) {
    UNROLLED for (int at = 0; at < 4; at++)
        UNROLLED for (int s = 0; s < 2; s++)
            sums[s] = (Ints)ADD_QUADS((Wide)sums[s], (Wide)weights[s][at], WIDE(set1_epi32)(x[at]));
}
INLINE Ints finish_dots(Ints sums, int bits) { return sums; }
#else
#define SIGNED_BYTES 1
#ifndef KEEP_ORDER  // or the compiler puts the additions off, and runs out of registers
#define KEEP_ORDER(sums) __asm__ volatile("" : "+v"(sums))
#endif
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

INLINE Ints add_pairs(Wide pairs) { return (Ints)WIDE(madd_epi16)(pairs, WIDE(set1_epi16)(1)); }

// Pairs of products are summed in int16 for as long as they fit. One factor must be unsigned, and even a single pair
// fits only if it is at most 128, so weights of 8 bits hand their signs to x.
INLINE void add_dots(Ints sums[2], Ints weights[2][4], const int32_t *x, int bits) {
    const int run = bits == 8 ? 1 : 128 >> bits;
    Wide pairs[2];
    UNROLLED for (int at = 0; at < 4; at++) {
        Wide quad = WIDE(set1_epi32)(x[at]);
        UNROLLED for (int s = 0; s < 2; s++) {
            Wide some = (Wide)weights[s][at];
            Wide more = bits == 8 ? WIDE(maddubs_epi16)(WIDE(abs_epi8)(some), times_sign(quad, some))
                                  : WIDE(maddubs_epi16)(some, quad);
            if (bits == 4) sums[s] = (Ints)((Shorts)sums[s] + (Shorts)more);
            else pairs[s] = at % run ? WIDE(add_epi16)(pairs[s], more) : more;
            if (bits != 4 && (at + 1) % run == 0) sums[s] += add_pairs(pairs[s]);
            if (bits == 4 || (at + 1) % run == 0) KEEP_ORDER(sums[s]);
        }
    }
}
INLINE Ints finish_dots(Ints sums, int bits) { return bits == 4 ? add_pairs((Wide)sums) : sums; }
#endif

#else
#define SIGNED_BYTES 1
INLINE Ints translate(const void *table, Ints codes) { return (Ints)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)codes); }
INLINE void narrow(void *to, const Ints x[8]) {
    UNROLLED for (int at = 0; at < 8; at += 2)
        vst1_s8((int8_t *)to + 4 * at, vmovn_s16(vuzp1q_s16((int16x8_t)x[at], (int16x8_t)x[at + 1])));
}

#ifdef __ARM_FEATURE_DOTPROD
#define ADD_QUADS vdotq_laneq_s32
#else
#define ADD_QUADS(sums, weights, x, lane) add_quads(sums, weights, (int8x16_t)vdupq_laneq_s32((int32x4_t)x, lane))
INLINE int32x4_t add_quads(int32x4_t sums, int8x16_t a, int8x16_t b) {
    return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
}
#endif
INLINE void add_dots(Ints sums[2], Ints weights[2][4], const int32_t *x, int bits) {
    int8x16_t quads = (int8x16_t)vld1q_s32(x);
    UNROLLED for (int s = 0; s < 2; s++) {
        int32x4_t some = ADD_QUADS((int32x4_t)sums[s], (int8x16_t)weights[s][0], quads, 0);
        some = ADD_QUADS(some, (int8x16_t)weights[s][1], quads, 1);
        some = ADD_QUADS(some, (int8x16_t)weights[s][2], quads, 2);
        sums[s] = (Ints)ADD_QUADS(some, (int8x16_t)weights[s][3], quads, 3);
    }
}
INLINE Ints finish_dots(Ints sums, int bits) { return sums; }
#endif
