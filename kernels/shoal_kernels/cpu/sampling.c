// Draws a token from each row of logits. interface.py gives the order of the steps, and sampling/noise.py the noise.

#include <float.h>

#include "elements.h"

#define BLOCK_TOKENS 128
#define MAX_LOGIT 1e30f  // stays finite when divided by the lowest temperature
#define STRIDE 0x9E3779B97F4A7C15
#define DIGIT_BITS 11

static inline uint64_t mix(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

static inline float uniform_for(uint64_t key, uint64_t token) {
    float uniform = ((int32_t)(mix(token * STRIDE + key) >> 33) + 0.5f) * 0x1p-31f;
    return uniform < 1 ? uniform : 1 - 0x1p-24f;
}

static inline float gumbel(uint64_t key, uint64_t token) { return -logf(-log1pf(-uniform_for(key, token))); }

// The noise is at most -log(uniform). So few tokens can beat the best so far, and only those need their logarithms.
static int32_t gumbel_argmax(const float *scores, int64_t vocab, uint64_t key) {
    float best = -INFINITY;
    int32_t winner = 0;
    for (int64_t first = 0; first < vocab; first += BLOCK_TOKENS) {
        int64_t end = first + BLOCK_TOKENS < vocab ? first + BLOCK_TOKENS : vocab;
        int near = 0, hopefuls = 0;
        for (int64_t token = first; token < end; token++) near += scores[token] > best - 23;  // beyond any noise
        if (!near) continue;
#pragma omp simd reduction(+ : hopefuls)
        for (int64_t token = first; token < end; token++)  // The margin is far above any rounding.
            hopefuls += uniform_for(key, token) < 1.001f * exponential(scores[token] - best);
        for (int64_t token = first; hopefuls && token < end; token++) {
            float noisy = scores[token] + gumbel(key, token);
            if (noisy > best) best = noisy, winner = token;
        }
    }
    return winner;
}

// Maps a float's bits to an integer of the same order, and back.
static inline int32_t in_order(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

// The highest score that, with all above it, weighs `wanted`: a radix select among the scores from `lowest` up.
// A token weighs 1, unless `by_mass`. Then it weighs exp(score - peak), and `wanted` is a share of the whole.
static float lowest_kept(const float *scores, int64_t vocab, float lowest, float peak, double wanted, bool by_mass) {
    uint64_t prefix = 0;
    for (int shift = 2 * DIGIT_BITS; shift >= 0; shift -= DIGIT_BITS) {
        double weights[1 << DIGIT_BITS] = {0}, total = 0;
        for (int64_t token = 0; token < vocab; token++) {
            int32_t bits;
            memcpy(&bits, scores + token, sizeof bits);
            uint64_t digits = ((uint32_t)in_order(bits) ^ 1u << 31) >> shift;
            if (digits >> DIGIT_BITS == prefix && scores[token] >= lowest)
                weights[digits % (1 << DIGIT_BITS)] += by_mass ? exponential(scores[token] - peak) : 1;
        }
        if (by_mass && shift == 2 * DIGIT_BITS) {
            for (int digit = 0; digit < 1 << DIGIT_BITS; digit++) total += weights[digit];
            wanted *= total;
        }
        int chosen = 0;
        for (int digit = (1 << DIGIT_BITS) - 1; digit >= 0; digit--) {
            if (!weights[digit]) continue;
            chosen = digit;
            if (weights[digit] >= wanted) break;
            wanted -= weights[digit];
        }
        prefix = prefix << DIGIT_BITS | chosen;
    }
    int32_t bits = in_order(prefix ^ 1u << 31);
    memcpy(&lowest, &bits, sizeof lowest);
    return lowest;
}

// The history is `known` tokens, then `drafted` drafts. Its first `prompt` tokens count only for repetition.
static void penalize(float *scores, int64_t vocab, const int32_t *tokens, int64_t known, const int32_t *drafts,
                     int64_t drafted, int64_t prompt, float repetition, float presence, float frequency) {
    bool seen[vocab];
    memset(seen, 0, sizeof seen);
    for (int64_t i = 0; i < known + drafted; i++) {
        int32_t token = i < known ? tokens[i] : drafts[i - known];
        if (!seen[token]) scores[token] = scores[token] > 0 ? scores[token] / repetition : scores[token] * repetition;
        seen[token] = true;
    }
    for (int64_t i = prompt; i < known + drafted; i++) {
        int32_t token = i < known ? tokens[i] : drafts[i - known];
        scores[token] -= seen[token] ? presence + frequency : frequency;
        seen[token] = false;
    }
}

// Bans NaN, applies the temperature, and returns the highest score.
static float temper(float *scores, int64_t vocab, float temperature) {
    float peak = -INFINITY;
#pragma omp simd reduction(max : peak)
    for (int64_t token = 0; token < vocab; token++) {
        float score = scores[token] > -INFINITY ? scores[token] : -INFINITY;
        scores[token] = score = (score == INFINITY ? MAX_LOGIT : score) / temperature;
        peak = score > peak ? score : peak;
    }
    return peak;
}

static int32_t first_at(const float *scores, int64_t vocab, float peak) {
    int32_t first = INT32_MAX;
    for (int32_t token = 0; token < vocab; token++) {
        int32_t own = scores[token] == peak ? token : INT32_MAX;
        first = own < first ? own : first;
    }
    return first < vocab ? first : 0;
}

// Takes the fields of a `SamplingTable` and of `Draws`, in their order, and later the widths of those that have two
// dimensions. `drafts` and `allowed` may be null.
EXPORT sample(float *logits, int32_t *drawn, const int32_t *tokens, const int32_t *prompt_lengths, const int64_t *seeds,
            const float *temperature, const float *top_p, const float *min_p, const float *repetition,
            const float *presence, const float *frequency, const int32_t *top_k, const int32_t *min_lengths,
            const int32_t *stop_ids, const int32_t *bias_ids, const float *bias_values, const int32_t *rows,
            const int32_t *positions, const int32_t *drafts, const int32_t *allowed, int64_t draws, int64_t vocab,
            int64_t row_length, int64_t stops, int64_t biases, int64_t depth, int64_t words, int64_t keep_scores) {
#pragma omp parallel for schedule(dynamic) if (draws > 1)
    for (int64_t draw = 0; draw < draws; draw++) {
        float *scores = logits + draw * vocab;
        int64_t row = rows[draw], position = positions[draw];
        if (repetition[row] != 1 || presence[row] || frequency[row]) {
            int32_t own[depth + 1], drafted = 0;
            for (int64_t i = draw * depth; i < (draw + 1) * depth; i++)
                if (drafts[i] >= 0) own[drafted++] = drafts[i];
            int64_t known = position < drafted ? 0 : position - drafted;
            penalize(scores, vocab, tokens + row * row_length, known < row_length ? known : row_length, own, drafted,
                     prompt_lengths[row], repetition[row], presence[row], frequency[row]);
        }
        for (int64_t i = row * biases; i < (row + 1) * biases && bias_ids[i] >= 0; i++)
            scores[bias_ids[i]] += bias_values[i];
        for (int64_t i = row * stops; position < min_lengths[row] && i < (row + 1) * stops && stop_ids[i] >= 0; i++)
            scores[stop_ids[i]] = -INFINITY;
        for (int64_t token = 0; allowed && token < vocab; token++)
            scores[token] = allowed[draw * words + token / 32] >> token % 32 & 1 ? scores[token] : -INFINITY;

        float peak = temper(scores, vocab, temperature[row] ? temperature[row] : 1), lowest = -INFINITY;
        if (!temperature[row] || peak <= -FLT_MAX) {  // clang starts a maximum from there, and not from infinity.
            drawn[draw] = first_at(scores, vocab, peak);
            continue;
        }
        if (top_k[row] > 0 && top_k[row] < vocab) lowest = lowest_kept(scores, vocab, lowest, peak, top_k[row], false);
        if (top_p[row] < 1) lowest = lowest_kept(scores, vocab, lowest, peak, top_p[row], true);
        lowest = fmaxf(lowest, peak + logf(min_p[row]));
        if (lowest > -INFINITY)
            for (int64_t token = 0; token < vocab; token++)
                scores[token] = scores[token] < lowest ? -INFINITY : scores[token];
        uint64_t key = mix(mix(seeds[row] + STRIDE) + position * STRIDE);
        drawn[draw] = gumbel_argmax(scores, vocab, key);
        for (int64_t token = 0; keep_scores && token < vocab; token++)
            if (scores[token] > -INFINITY) scores[token] += gumbel(key, token);
    }
}
