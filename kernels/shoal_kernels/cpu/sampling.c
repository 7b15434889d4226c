// The argmax of scores with Gumbel noise. sampling/noise.py defines the noise.

#include "elements.h"

#define BLOCK_TOKENS 128

static inline float uniform_for(uint64_t key, uint64_t token) {
    uint64_t x = token * 0x9E3779B97F4A7C15 + key;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    float uniform = ((int32_t)((x ^ x >> 31) >> 33) + 0.5f) * 0x1p-31f;
    return uniform < 1 ? uniform : 1 - 0x1p-24f;
}

// The noise is at most -log(uniform). So few tokens can beat the best so far, and only those need their logarithms.
void gumbel_argmax(const float *scores, const uint64_t *key, int64_t *winner, int64_t tokens) {
    float best = -INFINITY;
    *winner = 0;
    for (int64_t first = 0; first < tokens; first += BLOCK_TOKENS) {
        int64_t end = first + BLOCK_TOKENS < tokens ? first + BLOCK_TOKENS : tokens;
        int hopefuls = 0;
#pragma omp simd reduction(+ : hopefuls)
        for (int64_t token = first; token < end; token++)  // The margin is far above any rounding.
            hopefuls += uniform_for(*key, token) < 1.001f * exponential(scores[token] - best);
        for (int64_t token = first; hopefuls && token < end; token++) {
            float noisy = scores[token] - logf(-log1pf(-uniform_for(*key, token)));
            if (noisy > best) best = noisy, *winner = token;
        }
    }
}
