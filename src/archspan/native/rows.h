// Element-wise work and row sums, each in one pass over memory. Tensors are contiguous.
#pragma once
#include "vector.h"

#define EACH_VECTOR(count) for (Size i = 0, n = (count); n > 0; i += WIDTH, n -= WIDTH)
constexpr Size WORTH_THREADS = 1 << 15;

template <class T>
void rms_norm(const T* x, const T* weight, T* out, float* scales, Size rows, Size width, float eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Size row = 0; row < rows; row++) {
        const T* own = x + row * width;
        Vec squares{};
        EACH_VECTOR(width) squares += load(own + i, n) * load(own + i, n);
        float scale = 1 / sqrtf(total(squares) / width + eps);
        if (scales) scales[row] = scale;
        EACH_VECTOR(width) store(out + row * width + i, rounded<T>(load(own + i, n) * scale) * load(weight + i, n), n);
    }
}

// `grad_weights` is [parts, width] and zeroed. The caller sums the parts, so no thread count changes the result.
template <class T>
void rms_norm_backward(const T* x, const T* weight, const float* scales, const T* grad, T* grad_x,
                       float* grad_weights, Size parts, Size rows, Size width) {
#pragma omp parallel for
    for (Size part = 0; part < parts; part++) {
        float* sums = grad_weights + part * width;
        for (Size row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
            Size at = row * width;
            float scale = scales[row];
            Vec along{};
            EACH_VECTOR(width) {
                Vec product = load(grad + at + i, n) * load(x + at + i, n) * scale;
                store(sums + i, load(sums + i, n) + product, n);
                along += product * load(weight + i, n);
            }
            float share = total(along) * scale / width;
            EACH_VECTOR(width) {
                Vec own = load(grad + at + i, n) * load(weight + i, n) - load(x + at + i, n) * share;
                store(grad_x + at + i, own * scale, n);
            }
        }
    }
}

template <class T>
void swiglu(const T* gates, const T* ups, Size stride, T* out, Size rows, Size width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Size row = 0; row < rows; row++) {
        EACH_VECTOR(width) {
            Vec gate = load(gates + row * stride + i, n);
            store(out + row * width + i, gate / (1 + exponential(-gate)) * load(ups + row * stride + i, n), n);
        }
    }
}

// Each row of `x` holds the gate, then the up projection.
template <class T>
void swiglu_backward(const T* x, const T* grad, T* grad_x, Size rows, Size width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (Size row = 0; row < rows; row++) {
        Size at = 2 * row * width;
        EACH_VECTOR(width) {
            Vec gate = load(x + at + i, n), sigmoid = 1 / (1 + exponential(-gate));
            Vec own = load(grad + row * width + i, n) * sigmoid;
            store(grad_x + at + i, own * load(x + at + width + i, n) * (1 + gate * (1 - sigmoid)), n);
            store(grad_x + at + width + i, own * gate, n);
        }
    }
}

// `x` is [tokens, heads, channels] with the given strides. `cos` and `sin` are [tokens, half].
template <class T>
void rotate(const T* x, Size token_stride, Size head_stride, const T* cos, const T* sin, T* out, Size tokens,
            Size heads, Size channels, Size half, float sign) {
#pragma omp parallel for if (tokens * heads * channels > WORTH_THREADS)
    for (Size token = 0; token < tokens; token++)
        for (Size head = 0; head < heads; head++) {
            const T* from = x + token * token_stride + head * head_stride;
            T* to = out + (token * heads + head) * channels;
            EACH_VECTOR(half) {
                Vec c = load(cos + token * half + i, n), s = load(sin + token * half + i, n) * sign;
                Vec first = load(from + i, n), second = load(from + half + i, n);
                store(to + i, first * c - second * s, n);
                store(to + half + i, second * c + first * s, n);
            }
            if (channels > 2 * half) memcpy(to + 2 * half, from + 2 * half, (channels - 2 * half) * sizeof(T));
        }
}

// `sums` is [3, rows]: each row's peak, then the sums of exp(x) and x exp(x) for x = logit - peak.
template <class T>
void softmax_sums(const T* logits, float* sums, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) {
        const T* own = logits + row * width;
        auto at = [&](Size i, Size n) { return lanes() < (int32_t)n ? load(own + i, n) : splat(UNSEEN); };
        Vec best = splat(UNSEEN), weights{}, moments{};
        EACH_VECTOR(width) best = maximum(at(i, n), best);
        float top = peak(best);
        EACH_VECTOR(width) {
            Vec shifted = at(i, n) - top, weight = exponential(shifted);
            weights += weight, moments += weight * shifted;
        }
        sums[row] = top, sums[rows + row] = total(weights), sums[2 * rows + row] = total(moments);
    }
}

// In place: a logit becomes p * (constant + slope * log p), plus `at_target` in the row's target column.
// `factors` is [4, rows]: the log-sum-exp, the constant, the slope and `at_target`.
template <class T>
void softmax_gradient(T* logits, const float* factors, const Size* targets, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) {
        T* own = logits + row * width;
        float lse = factors[row], constant = factors[rows + row], slope = factors[2 * rows + row];
        Vec at_target = splat(factors[3 * rows + row]);
        EACH_VECTOR(width) {
            Vec logprobs = load(own + i, n) - lse, extra = lanes() == int32_t(targets[row] - i) ? at_target : Vec{};
            store(own + i, exponential(logprobs) * (constant + slope * logprobs) + extra, n);
        }
    }
}
