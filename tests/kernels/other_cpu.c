// Runs the products as a program of their own, for test_other_cpus.py. It first writes the sizes that packing needs.
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef EMULATED  // x86's wider instructions, as SIMDe defines them in plain C
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#define KEEP_ORDER(sums)
#define __asm__(...)
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm512_madd_epi16  // SIMDe 0.7 gives this name the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define BY_LANES(name, To, type, From, value)                  \
    static To name##_by_lanes(From x) {                        \
        type __attribute__((vector_size(64))) y;               \
        for (int at = 0; at < 16; at++) y[at] = value;         \
        return (To)y;                                          \
    }
BY_LANES(cvtph, __m512, float, __m256i, _cvtsh_ss(((__v16hu)x)[at]))
BY_LANES(cvtepu16, __m512i, int, __m256i, ((__v16hu)x)[at])
BY_LANES(cvtepi8, __m512i, int, __m128i, ((__v16qs)x)[at])
#define _mm512_cvtph_ps cvtph_by_lanes
#define _mm512_cvtepu16_epi32 cvtepu16_by_lanes
#define _mm512_cvtepi8_epi32 cvtepi8_by_lanes
#define __AVXVNNI__ 1
#if EMULATED >= 512
#define __AVX512BW__ 1
#endif
#if EMULATED > 512
#define __AVX512VNNI__ 1
#endif
#endif

#include "linear.c"

static int32_t in_turn(int64_t first, int64_t stop, int64_t grain, Tasks *tasks, void *job) {
    tasks(first, stop, job);
    return 0;
}

static int32_t one_thread(uint32_t *count) { return *count = 1, 0; }

// Each array comes after its size.
static void *take(int64_t *bytes) {
    if (!fread(bytes, sizeof *bytes, 1, stdin)) exit(0);
    void *array = malloc(*bytes);
    if (fread(array, 1, *bytes, stdin) != *bytes) exit(1);
    return array;
}

int main(void) {
    parallel_for = in_turn, get_num_threads = one_thread;
    printf("%d %d %d %d\n", PANEL, STREAMS, TURN, CODED_PANEL);
    for (int64_t bytes; !fflush(stdout);) {
        Matrix *m = take(&bytes);
        m->panels = take(&bytes), m->scales = take(&bytes);
        uint8_t *codes = take(&bytes);
        float *x = take(&bytes);
        int64_t rows = bytes / sizeof *x / m->inputs;
        float y[MAX(rows * m->outputs, m->inputs)];
        if (m->type == CODES) pack_codes(m, codes);
        multiply(&(Weight){m, 0, m->inputs, m->outputs}, x, 0, y, rows, 0);
        fwrite(y, sizeof *y, rows * m->outputs, stdout);
        for (int64_t row = 0; m->type == CODES && row < m->outputs; row++)
            look_up(m, &row, y, 1), fwrite(y, sizeof *y, m->inputs, stdout);
    }
}
