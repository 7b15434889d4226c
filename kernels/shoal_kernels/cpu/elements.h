// The type of weights, activations and KV: float, or bfloat16 with -DBFLOAT16. All arithmetic is in float.

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// library.py reads the parameters of each function that is marked so. They are pointers and int64_t, and the last may
// be a float.
#define EXPORT void

// As many floats as one of this processor's registers holds.
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif

typedef float lanes __attribute__((vector_size(4 * LANES), aligned(4)));

#ifdef BFLOAT16

typedef uint16_t element;
typedef uint16_t narrow_lanes __attribute__((vector_size(2 * LANES), aligned(2)));
typedef uint32_t wide_lanes __attribute__((vector_size(4 * LANES)));

static inline float widen(element value) {
    uint32_t bits = (uint32_t)value << 16;
    float wide;
    memcpy(&wide, &bits, sizeof wide);
    return wide;
}

// Rounds to the nearest, and ties to even, as PyTorch does.
static inline element narrow(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static inline lanes load(const element *from) {
    return (lanes)(__builtin_convertvector(*(const narrow_lanes *)from, wide_lanes) << 16);
}

#else

typedef float element;

static inline float widen(element value) { return value; }
static inline element narrow(float value) { return value; }
static inline lanes load(const element *from) { return *(const lanes *)from; }

#endif

// expf within 3e-7, in a form that a loop can be vectorized over. It is 0 below -87 and infinite above 88.
static inline float exponential(float x) {
    const float rounder = 0x1.8p23f;  // Adding this leaves a whole number, which the low bits then hold.
    float shifted = x * 1.44269504f + rounder, twos = shifted - rounder;
    float rest = x - twos * 0.693359375f + twos * 2.12194440e-4f;  // ln 2 in two parts, the first exact
    float series = 1 / 24.f + rest * (1 / 120.f + rest * (1 / 720.f));
    series = 1 + rest * (1 + rest * (1 / 2.f + rest * (1 / 6.f + rest * series)));
    union {
        float value;
        uint32_t bits;
    } power = {shifted};
    power.bits = (power.bits + 127) << 23;
    return x < -87 ? 0 : x > 88 ? INFINITY : series * power.value;
}
