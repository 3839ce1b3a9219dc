// One new token for each live response: store its key and value, and attend to its prompt and to itself.
#pragma once
#include "vector.h"

// HEADS query heads over one run of keys.
template <int HEADS, class T>
INLINE void score_keys(const float* query, Size padded, const T* keys, Size count, Size channels, float* scores, Size stride) {
    for (Size key = 0; key < count; key++) {
        Vec dots[HEADS] = {};
        for (Size i = 0; i < channels; i += WIDTH) {
            Vec part = load(keys + key * channels + i, channels - i);
#pragma GCC unroll 4
            for (int head = 0; head < HEADS; head++) dots[head] += part * load(query + head * padded + i);
        }
#pragma GCC unroll 4
        for (int head = 0; head < HEADS; head++) scores[head * stride + key] = total(dots[head]);
    }
}

template <int HEADS, class T>
INLINE void attend_heads(const float* query, Size padded, const T* const keys[2], const T* const values[2],
                         const Size counts[2], Size channels, float* scores, T* out) {
    Size count = counts[0] + counts[1], stride = round_up(count, WIDTH);
    for (int run = 0; run < 2; run++) score_keys<HEADS>(query, padded, keys[run], counts[run], channels, scores + run * counts[0], stride);
    float totals[HEADS];
    for (int head = 0; head < HEADS; head++) {
        float* own = scores + head * stride;
        for (Size key = count; key < stride; key++) own[key] = UNSEEN;
        Vec best = splat(UNSEEN), sum{};
        for (Size i = 0; i < stride; i += WIDTH) best = maximum(load(own + i), best);
        float top = peak(best);
        for (Size i = 0; i < stride; i += WIDTH) store(own + i, exponential(load(own + i) - top)), sum += load(own + i);
        totals[head] = total(sum);
    }
    for (Size i = 0; i < channels; i += ACROSS * WIDTH) {
        Vec sums[HEADS * ACROSS] = {};
        for (int run = 0; run < 2; run++)
            for (Size key = 0; key < counts[run]; key++)
#pragma GCC unroll 4
                for (int part = 0; part < ACROSS; part++) {
                    Size at = i + part * WIDTH;
                    Vec value = at < channels ? load(values[run] + key * channels + at, channels - at) : Vec{};
#pragma GCC unroll 4
                    for (int head = 0; head < HEADS; head++) sums[head * ACROSS + part] += value * scores[head * stride + run * counts[0] + key];
                }
#pragma GCC unroll 16
        for (int t = 0; t < HEADS * ACROSS; t++)
            if (Size at = i + t % ACROSS * WIDTH; at < channels) store(out + t / ACROSS * channels + at, sums[t] / totals[t / ACROSS], channels - at);
    }
}

// `prompts` is [2, slots, key heads, prompt_tokens, channels], and `responses` the same for rows.
// `places` is [rows, 3]: the slot, the prompt's length, and how many of the row's tokens are held already.
template <class T>
void decode(const T* q, const T* k, const T* v, const T* prompts, T* responses, const Size* places, T* out, Size rows,
            Size key_heads, Size sharing, Size channels, Size slots, Size prompt_tokens, Size capacity, Size new_tokens,
            Size window, float scale) {
    Size padded = round_up(channels, WIDTH);
#pragma omp parallel
    {
        Scratch query(sharing * padded), scores(4 * round_up(prompt_tokens + new_tokens, WIDTH));
#pragma omp for schedule(dynamic, 8)
        for (Size task = 0; task < rows * key_heads; task++) {
            Size row = task % rows, head = task / rows, pair = row * key_heads + head;
            Size slot = places[3 * row], prompt = places[3 * row + 1], held = places[3 * row + 2];
            const T* shared = prompts + (slot * key_heads + head) * prompt_tokens * channels;
            T* own = responses + pair * new_tokens * channels;
            Size to_shared_values = slots * key_heads * prompt_tokens * channels, to_own_values = capacity * key_heads * new_tokens * channels;
            memcpy(own + held * channels, k + pair * channels, channels * sizeof(T));
            memcpy(own + to_own_values + held * channels, v + pair * channels, channels * sizeof(T));

            Size hidden = window ? larger(0, prompt + held + 1 - window) : 0;
            Size skipped[2] = {smaller(hidden, prompt), larger(0, hidden - prompt)}, counts[2] = {prompt - skipped[0], held + 1 - skipped[1]};
            const T* keys[2] = {shared + skipped[0] * channels, own + skipped[1] * channels};
            const T* values[2] = {keys[0] + to_shared_values, keys[1] + to_own_values};
            for (Size n = 0; n < sharing; n++) convert(q + (pair * sharing + n) * channels, query + n * padded, channels, scale);
            for (Size n = 0; n < sharing; n += 4) {
                T* to = out + (pair * sharing + n) * channels;
                switch (sharing - n) {
                    case 1: attend_heads<1>(query + n * padded, padded, keys, values, counts, channels, scores, to); break;
                    case 2: attend_heads<2>(query + n * padded, padded, keys, values, counts, channels, scores, to); break;
                    case 3: attend_heads<3>(query + n * padded, padded, keys, values, counts, channels, scores, to); break;
                    default: attend_heads<4>(query + n * padded, padded, keys, values, counts, channels, scores, to);
                }
            }
        }
    }
}
