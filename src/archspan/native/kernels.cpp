// The library's entry points: for each kernel and dtype, a pointer under a plain C name.
#include "attention.h"
#include "decoding.h"
#include "products.h"
#include "rows.h"

#define EXPORT(name) \
    extern "C" { auto name##_float = name<float>; auto name##_bfloat16 = name<bfloat16>; }

#ifdef HAS_PRODUCTS
EXPORT(multiply)
extern "C" { auto pack_weight_bfloat16 = pack_weight; auto multiply_packed_bfloat16 = multiply_packed; }
#endif
EXPORT(attention)
EXPORT(attention_backward)
EXPORT(decode)
EXPORT(rms_norm)
EXPORT(rms_norm_backward)
EXPORT(rotate)
EXPORT(softmax_gradient)
EXPORT(softmax_sums)
EXPORT(swiglu)
EXPORT(swiglu_backward)
