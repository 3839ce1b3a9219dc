// Vectors of float32 at the processor's width, loaded from and stored as float32 or bfloat16.
#pragma once
#include <omp.h>

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#if defined(__AVX512F__)
constexpr int WIDTH = 16, ACROSS = 4;  // ACROSS: how many vectors wide a product's tile is
#elif defined(__AVX__)
constexpr int WIDTH = 8, ACROSS = 2;
#else
constexpr int WIDTH = 4, ACROSS = 4;
#endif
#define INLINE static inline __attribute__((always_inline))

using Size = int64_t;
using bfloat16 = uint16_t;
typedef float Vec __attribute__((vector_size(WIDTH * 4)));
typedef int32_t Ints __attribute__((vector_size(WIDTH * 4)));
typedef uint32_t Bits __attribute__((vector_size(WIDTH * 4)));
typedef uint16_t Halves __attribute__((vector_size(WIDTH * 2)));

constexpr float UNSEEN = -1e30f;  // finite, so that differences of it are not NaN

INLINE Size smaller(Size a, Size b) { return a < b ? a : b; }
INLINE Size larger(Size a, Size b) { return a > b ? a : b; }
INLINE Size round_up(Size size, Size multiple) { return (size + multiple - 1) / multiple * multiple; }
INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }

INLINE Ints lanes() {
    Ints numbers{};
    for (int lane = 0; lane < WIDTH; lane++) numbers[lane] = lane;
    return numbers;
}

// Only the first `count` elements are touched. Lanes past them load as 0.
// A call to memcpy for the tail would make the compiler keep the caller's vectors out of registers.
template <class V, class T>
INLINE V read(const T* from, Size count) {
    V whole;
    if (__builtin_expect(count >= WIDTH, 1)) return memcpy(&whole, from, sizeof whole), whole;
    V part{};
    for (Size lane = 0; lane < count; lane++) part[lane] = from[lane];
    return part;
}

template <class V, class T>
INLINE void write(T* to, V value, Size count) {
    if (__builtin_expect(count >= WIDTH, 1)) {
        memcpy(to, &value, sizeof value);
    } else {
        for (Size lane = 0; lane < count; lane++) to[lane] = value[lane];
    }
}

INLINE Bits nearest_bfloat16(Vec value) {
    Bits bits = (Bits)value;
    return value == value ? (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000 : Bits{} + 0x7FC00000;
}

INLINE Vec load(const float* from, Size count = WIDTH) { return read<Vec>(from, count); }
INLINE void store(float* to, Vec value, Size count = WIDTH) { write(to, value, count); }

INLINE Vec load(const bfloat16* from, Size count = WIDTH) {
    Halves halves = read<Halves>(from, count);
#if defined(__AVX512F__) && !defined(__clang__)  // GCC would widen in two halves
    typedef short Shorts __attribute__((vector_size(32)));
    return (Vec)(__builtin_ia32_pmovzxwd512_mask((Shorts)halves, Ints{}, -1) << 16);
#else
    return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

INLINE void store(bfloat16* to, Vec value, Size count = WIDTH) {
    write(to, __builtin_convertvector(nearest_bfloat16(value) >> 16, Halves), count);
}

// What the value would be after a trip through T.
template <class T>
INLINE Vec rounded(Vec value) { return sizeof(T) == 2 ? (Vec)nearest_bfloat16(value) : value; }

template <class From, class To>
INLINE void convert(const From* from, To* to, Size count, float scale = 1) {
    for (Size i = 0; i < count; i += WIDTH) store(to + i, load(from + i, count - i) * scale, count - i);
}

INLINE float total(Vec value) {
    typedef float Four __attribute__((vector_size(16)));
    union { Vec whole; Four parts[WIDTH / 4]; } split{value};
    Four sum = split.parts[0];
#pragma GCC unroll 4
    for (int part = 1; part < WIDTH / 4; part++) sum += split.parts[part];
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE float peak(Vec value) {
    float best = value[0];
    for (int lane = 1; lane < WIDTH; lane++) best = value[lane] > best ? value[lane] : best;
    return best;
}

// To float32's precision: 2^n times a Taylor series in the remainder. NaN stays NaN.
INLINE Vec exponential(Vec x) {
    constexpr float ROUNDER = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
    x = x > 88.f ? splat(88.f) : x;
    Vec shifted = x * 1.44269504f + ROUNDER, n = shifted - ROUNDER;
    Vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Vec series = (((r * (1 / 5040.f) + 1 / 720.f) * r + 1 / 120.f) * r + 1 / 24.f) * r + 1 / 6.f;
    series = ((series * r + 0.5f) * r + 1.f) * r + 1.f;
    return x < -87.f ? Vec{} : series * (Vec)(((Bits)shifted + 127) << 23);
}

// Aligned working memory.
struct Scratch {
    float* data;
    explicit Scratch(Size count, bool zeroed = true) : data((float*)aligned_alloc(64, round_up(4 * count + 1, 64))) {
        if (zeroed) memset(data, 0, 4 * count);
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() { free(data); }
    operator float*() const { return data; }
};
