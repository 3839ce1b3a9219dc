// Attention over a pack, in float32 whatever the tensors hold. Tensors are contiguous [tokens, heads, channels].
// A query sees two ranges of keys, its prompt's and its own response's: `ranges` is [queries, 4].
//
// A block's queries lie across the vector lanes, so a softmax needs no sum across lanes, and a mask is a compare.
#pragma once
#include "vector.h"

constexpr Size ROWS = 64, KEYS = 64, TILE = WIDTH * ACROSS, DOWN = 4;

// c[m][n] (+)= a[m][k] b[k][n]. `m` is rounded up to DOWN, and `n` is a multiple of TILE.
template <bool ADD>
static void product(const float* a, Size a_row, Size a_step, const float* b, float* c, Size m, Size n, Size k) {
    for (Size row = 0; row < m; row += DOWN)
        for (Size column = 0; column < n; column += TILE) {
            Vec sums[DOWN * ACROSS];
#pragma GCC unroll 16
            for (int t = 0; t < DOWN * ACROSS; t++)
                sums[t] = ADD ? load(c + (row + t / ACROSS) * n + column + t % ACROSS * WIDTH) : Vec{};
            for (Size step = 0; step < k; step++)
#pragma GCC unroll 16
                for (int t = 0; t < DOWN * ACROSS; t++)
                    sums[t] += a[(row + t / ACROSS) * a_row + step * a_step] * load(b + step * n + column + t % ACROSS * WIDTH);
#pragma GCC unroll 16
            for (int t = 0; t < DOWN * ACROSS; t++) store(c + (row + t / ACROSS) * n + column + t % ACROSS * WIDTH, sums[t]);
        }
}

struct Shape {
    Size queries, keys, key_heads, sharing, channels;
    Size padded() const { return round_up(channels, TILE); }
    Size blocks() const { return round_up(queries * sharing, ROWS) / ROWS; }
};

// Up to ROWS pairs of a token and a query head, all of which use one key head.
struct Block {
    Shape shape;
    Size key_head, first, count;
    alignas(64) int32_t bounds[4][ROWS] = {};

    Block(Shape shape, Size key_head, Size index, const int32_t* ranges)
        : shape(shape), key_head(key_head), first(index * ROWS), count(smaller(ROWS, shape.queries * shape.sharing - first)) {
        for (Size row = 0; row < count; row++)
            for (int side = 0; side < 4; side++) bounds[side][row] = ranges[(first + row) / shape.sharing * 4 + side];
    }

    Size place(Size row) const {  // among [tokens, heads]
        return ((first + row) / shape.sharing * shape.key_heads + key_head) * shape.sharing + (first + row) % shape.sharing;
    }

    // As [rows, padded channels], and as [channels, rows].
    template <class T>
    void gather(const T* from, float scale, float* by_row, float* by_channel) const {
        for (Size row = 0; row < ROWS; row++) {
            float* own = by_row + row * shape.padded();
            if (row < count) convert(from + place(row) * shape.channels, own, shape.channels, scale);
            else memset(own, 0, 4 * shape.channels);
            for (Size channel = 0; channel < shape.channels; channel++) by_channel[channel * ROWS + row] = own[channel];
        }
    }

    template <class T>
    void scatter(const float* by_channel, Size row, float scale, float* spare, T* to) const {
        for (Size channel = 0; channel < shape.channels; channel++) spare[channel] = by_channel[channel * ROWS + row];
        convert(spare, to + place(row) * shape.channels, shape.channels, scale);
    }

    // Calls visit(first key, count) for the tiles of keys that any row sees, with `keys` and `values` filled.
    template <class T, class Visit>
    void each_tile(const T* k, const T* v, float* keys, float* values, Visit visit) const {
        Size done = 0, starts[2] = {shape.keys, shape.keys}, ends[2] = {0, 0};
        for (int side = 0; side < 2; side++)
            for (Size row = 0; row < count; row++)
                if (bounds[2 * side][row] < bounds[2 * side + 1][row])
                    starts[side] = smaller(starts[side], bounds[2 * side][row]), ends[side] = larger(ends[side], bounds[2 * side + 1][row]);
        for (int turn = 0; turn < 2; turn++) {
            int side = turn ^ (starts[1] < starts[0]);
            for (Size start = larger(done, starts[side]); start < ends[side]; start = done) {
                done = smaller(start + KEYS, ends[side]);
                for (Size key = start; key < done; key++) {
                    Size at = (key * shape.key_heads + key_head) * shape.channels, to = (key - start) * shape.padded();
                    convert(k + at, keys + to, shape.channels), convert(v + at, values + to, shape.channels);
                }
                visit(start, done - start);
            }
        }
    }

    Ints sees(Size lane, int32_t key) const {
        auto bound = [&](int side) { return read<Ints>(bounds[side] + lane, WIDTH); };
        return ((bound(0) <= key) & (bound(1) > key)) | ((bound(2) <= key) & (bound(3) > key));
    }
};

template <class T>
void attention(const T* q, const T* k, const T* v, const int32_t* ranges, T* out, float* lse, Size queries, Size key_count,
               Size key_heads, Size sharing, Size channels, float scale) {
    Shape shape{queries, key_count, key_heads, sharing, channels};
    Size padded = shape.padded();
#pragma omp parallel
    {
        Scratch spare(ROWS * padded), query(padded * ROWS), sum(padded * ROWS), scores(KEYS * ROWS);
        Scratch keys(KEYS * padded), values(KEYS * padded), peaks(ROWS), totals(ROWS);
#pragma omp for schedule(dynamic)
        for (Size task = 0; task < key_heads * shape.blocks(); task++) {
            Block block(shape, task / shape.blocks(), task % shape.blocks(), ranges);
            block.gather(q, scale, spare, query);
            memset(sum, 0, 4 * padded * ROWS);
            for (Size row = 0; row < ROWS; row++) peaks[row] = UNSEEN, totals[row] = 0;
            block.each_tile(k, v, keys, values, [&](Size start, Size count) {
                product<false>(keys, padded, 1, query, scores, count, ROWS, channels);
                for (Size lane = 0; lane < ROWS; lane += WIDTH) {
                    Vec top = load(peaks + lane), added{};
                    for (Size key = 0; key < count; key++) {
                        Vec score = block.sees(lane, start + key) ? load(scores + key * ROWS + lane) : splat(-INFINITY);
                        store(scores + key * ROWS + lane, score), top = maximum(score, top);
                    }
                    for (Size key = 0; key < count; key++) {
                        Vec weight = exponential(load(scores + key * ROWS + lane) - top);
                        store(scores + key * ROWS + lane, weight), added += weight;
                    }
                    Vec kept = exponential(load(peaks + lane) - top);
                    store(peaks + lane, top), store(totals + lane, load(totals + lane) * kept + added);
                    for (Size at = lane; at < channels * ROWS; at += ROWS) store(sum + at, load(sum + at) * kept);
                }
                product<true>(values, 1, padded, scores, sum, channels, ROWS, count);
            });
            for (Size row = 0; row < block.count; row++) {
                block.scatter(sum, row, 1 / totals[row], spare, out);
                lse[block.place(row)] = peaks[row] + logf(totals[row]);
            }
        }
    }
}

// Each thread sums the keys' gradients over its own blocks. Those are added in a fixed order, so runs repeat exactly.
template <class T>
void attention_backward(const T* q, const T* k, const T* v, const int32_t* ranges, const T* out, const float* lse,
                        const T* grad, T* grad_q, T* grad_k, T* grad_v, Size queries, Size key_count, Size key_heads,
                        Size sharing, Size channels, float scale) {
    Shape shape{queries, key_count, key_heads, sharing, channels};
    Size padded = shape.padded(), span = (key_count + DOWN) * padded, threads = smaller(omp_get_max_threads(), shape.blocks());
    Scratch key_sums(threads * span), value_sums(threads * span);
#pragma omp parallel num_threads(threads)
    {
        Scratch query_rows(ROWS * padded), query(padded * ROWS), grad_rows(ROWS * padded), grads(padded * ROWS);
        Scratch keys(KEYS * padded), values(KEYS * padded), weights(KEYS * ROWS), slopes(KEYS * ROWS);
        Scratch sum(padded * ROWS), spare(padded), lses(ROWS), expected(ROWS);
        Size own = omp_get_thread_num() * span;
        for (Size head = 0; head < key_heads; head++) {
#pragma omp for schedule(static, 1)
            for (Size index = 0; index < shape.blocks(); index++) {
                Block block(shape, head, index, ranges);
                block.gather(q, scale, query_rows, query), block.gather(grad, 1, grad_rows, grads);
                memset(sum, 0, 4 * padded * ROWS);
                for (Size row = 0; row < block.count; row++) {
                    Vec dot{};
                    for (Size i = 0; i < channels; i += WIDTH)
                        dot += load(grad_rows + row * padded + i) * load(out + block.place(row) * channels + i, channels - i);
                    lses[row] = lse[block.place(row)], expected[row] = total(dot);
                }
                block.each_tile(k, v, keys, values, [&](Size start, Size count) {
                    product<false>(keys, padded, 1, query, weights, count, ROWS, channels);
                    product<false>(values, padded, 1, grads, slopes, count, ROWS, channels);
                    for (Size lane = 0; lane < ROWS; lane += WIDTH)
                        for (Size key = 0, at = lane; key < round_up(count, DOWN); key++, at += ROWS) {
                            Ints seen = key < count ? block.sees(lane, start + key) : Ints{};
                            Vec weight = seen ? exponential(load(weights + at) - load(lses + lane)) : Vec{};
                            store(weights + at, weight), store(slopes + at, weight * (load(slopes + at) - load(expected + lane)));
                        }
                    product<true>(keys, 1, padded, slopes, sum, channels, ROWS, count);
                    product<true>(slopes, ROWS, 1, query_rows, key_sums + own + start * padded, count, padded, ROWS);
                    product<true>(weights, ROWS, 1, grad_rows, value_sums + own + start * padded, count, padded, ROWS);
                });
                for (Size row = 0; row < block.count; row++) block.scatter(sum, row, scale, spare, grad_q);
            }
#pragma omp for
            for (Size key = 0; key < key_count; key++)
                for (Size i = 0; i < channels; i += WIDTH) {
                    Vec key_sum{}, value_sum{};
                    for (Size at = key * padded + i; at < threads * span; at += span) {
                        key_sum += load(key_sums + at), value_sum += load(value_sums + at);
                        store(key_sums + at, Vec{}), store(value_sums + at, Vec{});
                    }
                    Size to = (key * key_heads + head) * channels + i;
                    store(grad_k + to, key_sum, channels - i), store(grad_v + to, value_sum, channels - i);
                }
        }
    }
}
