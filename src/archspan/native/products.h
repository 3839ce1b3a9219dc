// bfloat16 matrix products on AVX-512's pair instruction. Unlike torch's, they can add straight into float32,
// and take a transposed operand at full speed. Matrices are contiguous.
#pragma once
#include "vector.h"
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__) && !defined(__clang__)  // with AMX, torch's own are several times faster

constexpr Size TALL = 6, PANEL = 64, BAND = 48, DEPTH = 3072;

INLINE Vec add_pairs(Vec sum, Bits a, Bits b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

// From [depth, width] to [depth / 2, size] pairs of neighbouring rows, filled up with zeros.
static void pair_rows(const bfloat16* from, Size stride, Size depth, Size width, Size size, uint32_t* to) {
    for (Size k = 0; k < depth; k += 2)
        for (Size i = 0; i < size; i += WIDTH) {
            Bits low{}, high{};
            if (i < width) low = (Bits)load(from + k * stride + i, width - i) >> 16;
            if (i < width && k + 1 < depth) high = (Bits)load(from + (k + 1) * stride + i, width - i);
            write(to + k / 2 * size + i, low | high, WIDTH);
        }
}

// The same from [width, depth], where the pairs are already side by side: a transposition, in blocks.
static void pair_columns(const bfloat16* from, Size stride, Size depth, Size width, uint32_t* to) {
    Ints first = (lanes() >> 1) + (lanes() & 1) * WIDTH, second = first + WIDTH / 2;
    for (Size i = 0; i < PANEL; i += WIDTH)
        for (Size k = 0; k < depth / 2; k += WIDTH) {
            Bits rows[WIDTH], mixed[WIDTH];
#pragma GCC unroll 16
            for (int r = 0; r < WIDTH; r++)
                rows[r] = i + r < width ? read<Bits>((const uint32_t*)(from + (i + r) * stride) + k, depth / 2 - k) : Bits{};
#pragma GCC unroll 4
            for (int round = 0; round < 4; round++) {
#pragma GCC unroll 16
                for (int r = 0; r < WIDTH; r++) mixed[r] = __builtin_shuffle(rows[r / 2], rows[r / 2 + WIDTH / 2], r % 2 ? second : first);
                memcpy(rows, mixed, sizeof rows);
            }
            for (int r = 0; r < smaller(WIDTH, depth / 2 - k); r++) write(to + (k + r) * PANEL + i, rows[r], WIDTH);
        }
}

// Apart from its caller, so that all the sums stay in registers. It fetches memory from `ahead` as it goes.
__attribute__((noinline)) static void tile_sums(const uint32_t* a, Size a_row, Size a_step, Size rows, const Bits* b, Size pairs,
                                                const char* ahead, Size stride, Vec* result) {
    Vec sums[TALL * ACROSS] = {};
    Size starts[TALL];
#pragma GCC unroll 6
    for (int r = 0; r < TALL; r++) starts[r] = smaller(r, rows - 1) * a_row;
    do {
#pragma GCC unroll 24
        for (int t = 0; t < TALL * ACROSS; t++) sums[t] = add_pairs(sums[t], Bits{} + a[starts[t / ACROSS]], b[t % ACROSS]);
        __builtin_prefetch(ahead, 0, 2);
        a += a_step, b += ACROSS, ahead += stride;
    } while (--pairs);
#pragma GCC unroll 24
    for (int t = 0; t < TALL * ACROSS; t++) result[t] = sums[t];
}

template <class Out>
static void tile(const uint32_t* a, Size a_row, Size a_step, const uint32_t* b, Size pairs, Out* c, Size c_row, Size rows, Size columns,
                 const void* ahead, Size stride) {
    Vec sums[TALL * ACROSS];
    for (Size r = 0; r < TALL; r++)
        for (Size i = 0; i < PANEL; i += 64 / sizeof(Out)) __builtin_prefetch(c + r * c_row + i, 1);
    tile_sums(a, a_row, a_step, rows, (const Bits*)b, pairs, (const char*)ahead, stride, sums);
    for (Size r = 0; r < smaller(TALL, rows); r++)
        for (Size i = 0; i < smaller(PANEL, columns); i += WIDTH) {
            Vec sum = sums[r * ACROSS + i / WIDTH];
            store(c + r * c_row + i, sizeof(Out) == 4 ? sum + load(c + r * c_row + i, columns - i) : sum, columns - i);
        }
}

// c [m, n] is set to a @ b if it is bfloat16, and has it added if it is float32. Either operand may be stored
// transposed. k is even unless `a` is transposed and `b` is not; for bfloat16 it is at most DEPTH.
template <class Out>
void multiply(Out* c, const bfloat16* a, const bfloat16* b, Size m, Size n, Size k, Size a_transposed, Size b_transposed) {
    Size tiles = round_up(m, TALL) / TALL, panels = round_up(n, PANEL) / PANEL, most = round_up(smaller(k, DEPTH), 2) / 2;
    Size chunk = a_transposed ? BAND * 32 : m;  // rows of `a` that are paired at a time
    Scratch paired(a_transposed ? round_up(smaller(m, chunk), BAND) * most : 0, false);
#pragma omp parallel
    {
        Scratch panel(PANEL * most, false);
        for (Size start = 0; start < k; start += DEPTH)
            for (Size top = 0; top < m; top += chunk) {
                Size depth = smaller(DEPTH, k - start), pairs = (depth + 1) / 2, held = -1;
                Size height = smaller(chunk, m - top), own_tiles = smaller(tiles, round_up(height, TALL) / TALL);
                if (a_transposed) {
#pragma omp for schedule(static)
                    for (Size row = 0; row < height; row += BAND)
                        pair_rows(a + start * m + top + row, m, depth, height - row, BAND, (uint32_t*)paired.data + row * pairs);
                }
#pragma omp for schedule(static)
                for (Size task = 0; task < panels * own_tiles; task++) {
                    Size column = task / own_tiles * PANEL, row = task % own_tiles * TALL;
                    uint32_t* packed = (uint32_t*)panel.data;
                    if (column != held && b_transposed) pair_columns(b + column * k + start, k, depth, n - column, packed);
                    else if (column != held) pair_rows(b + start * n + column, n, depth, n - column, PANEL, packed);
                    held = column;
                    Out* to = c + (top + row) * n + column;
                    if (a_transposed) tile((uint32_t*)paired.data + row / BAND * BAND * pairs + row % BAND, 1, BAND, packed, pairs, to, n, height - row, n - column, packed, 0);
                    else tile((const uint32_t*)(a + row * k + start), k / 2, 1, packed, pairs, to, n, height - row, n - column, packed, 0);
                }
            }
    }
}

// A weight [n, k] in the order that `multiply_packed` reads: [panels, k / 2, PANEL] pairs.
void pack_weight(const bfloat16* weight, uint32_t* packed, Size n, Size k) {
#pragma omp parallel for
    for (Size column = 0; column < n; column += PANEL) pair_columns(weight + column * k, k, k, n - column, packed + column * k / 2);
}

// With few rows, waiting for the weight would take half the time, so each panel's tiles fetch the next panel.
void multiply_packed(bfloat16* c, const bfloat16* a, const uint32_t* packed, Size m, Size n, Size k) {
    Size tiles = round_up(m, TALL) / TALL, pairs = k / 2, stride = smaller(64, (4 * PANEL + tiles - 1) / tiles);
#pragma omp parallel for schedule(static)
    for (Size task = 0; task < round_up(n, PANEL) / PANEL * tiles; task++) {
        Size column = task / tiles * PANEL, row = task % tiles * TALL;
        const uint32_t* panel = packed + column * pairs;
        const char* ahead = (const char*)(panel + PANEL * pairs) + task % tiles * stride * pairs;
        tile((const uint32_t*)a + row * pairs, pairs, 1, panel, pairs, c + row * n + column, n, m - row, n - column, ahead, stride);
    }
}
#define HAS_PRODUCTS
#endif
