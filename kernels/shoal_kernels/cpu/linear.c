// Products of a few tokens with a matrix, in which each weight comes from memory once. Every array is contiguous.
//
// A tile of sums stays in registers. The tiles are inlined so that their sizes are constants and their loops unroll.
// Each fetches the next tile's rows, which are too short for the processor to see the pattern by itself.

#include "elements.h"

#if defined(__AVX512F__) || defined(__aarch64__)  // These have 32 registers, and the others 16.
#define DOT_TOKENS 4
#define TRANSPOSED_ROWS 8
#else
#define DOT_TOKENS 2
#define TRANSPOSED_ROWS 6
#endif
#define DOT_ROWS 4
#define LINE 16  // the floats in a cache line

#define TILE static inline __attribute__((always_inline)) void

typedef struct {
    const element *matrix, *bias;  // `bias` may be null
    element *out;
    int64_t tokens, outputs, inputs;
} Product;

// Past the matrix's end a row is repeated, and `put` drops its sums.
static inline const element *row_at(const Product *p, int64_t output) {
    return p->matrix + (output < p->outputs ? output : p->outputs - 1) * p->inputs;
}

static inline void put(const Product *p, int64_t token, int64_t output, float sum) {
    if (output < p->outputs) p->out[token * p->outputs + output] = narrow(p->bias ? sum + widen(p->bias[output]) : sum);
}

// The lanes hold a run of inputs, and are added up at the end.
TILE dot_tile(const Product *p, const element *x, int64_t first_token, int tokens, int64_t first_row) {
    int64_t inputs = p->inputs, whole = inputs - inputs % LANES;
    const element *rows[DOT_ROWS];
    for (int row = 0; row < DOT_ROWS; row++) rows[row] = row_at(p, first_row + row);
    x += first_token * inputs;
    lanes parts[DOT_TOKENS][DOT_ROWS] = {0};
    for (int64_t i = 0; i < whole; i += LANES) {
        for (int row = 0; row < DOT_ROWS; row++) {
            lanes weights = load(rows[row] + i);
            __builtin_prefetch(rows[row] + DOT_ROWS * inputs + i);
            for (int token = 0; token < tokens; token++) parts[token][row] += weights * load(x + token * inputs + i);
        }
    }
    for (int token = 0; token < tokens; token++) {
        for (int row = 0; row < DOT_ROWS; row++) {
            float sum = sum_of(parts[token][row]);
            for (int64_t i = whole; i < inputs; i++) sum += widen(rows[row][i]) * widen(x[token * inputs + i]);
            put(p, first_token + token, first_row + row, sum);
        }
    }
}

// For tokens too few to fill the lanes.
void linear(const element *x, const element *matrix, const element *bias, element *out, int64_t tokens,
            int64_t outputs, int64_t inputs) {
    const Product p = {matrix, bias, out, tokens, outputs, inputs};
#pragma omp parallel for schedule(guided, 16)
    for (int64_t row = 0; row < outputs; row += DOT_ROWS) {
        int64_t token = 0;
        for (; token + DOT_TOKENS <= tokens; token += DOT_TOKENS) dot_tile(&p, x, token, DOT_TOKENS, row);
        for (; token < tokens; token++) dot_tile(&p, x, token, 1, row);
    }
}

// Each lane holds a token, and meets one weight at a time. `xt` has `inputs` vectors for each run of LANES tokens.
TILE transposed_tile(const Product *p, const lanes *xt, const float *const rows[TRANSPOSED_ROWS], int64_t first_token,
                     int vectors, int64_t first_row) {
    int64_t inputs = p->inputs, i = 0;
    const element *next = row_at(p, first_row + TRANSPOSED_ROWS);
    xt += first_token / LANES * inputs;
    lanes sums[2][TRANSPOSED_ROWS] = {0};
#define ADD_INPUT(input)                            \
    for (int row = 0; row < TRANSPOSED_ROWS; row++) \
        for (int v = 0; v < vectors; v++) sums[v][row] += rows[row][input] * xt[v * inputs + input]
    for (; i + LINE <= inputs; i += LINE) {
        for (int row = 0; row < TRANSPOSED_ROWS; row++) __builtin_prefetch(next + i * TRANSPOSED_ROWS + row * LINE);
#pragma GCC unroll 16
        for (int j = 0; j < LINE; j++) ADD_INPUT(i + j);
    }
    for (; i < inputs; i++) ADD_INPUT(i);
    for (int token = 0; token < vectors * LANES && first_token + token < p->tokens; token++) {
        for (int row = 0; row < TRANSPOSED_ROWS; row++)
            put(p, first_token + token, first_row + row, sums[token / LANES][row][token % LANES]);
    }
}

// `scratch` has room for the tokens, rounded up to 16, as floats.
void linear_transposed(const element *x, const element *matrix, const element *bias, element *out, lanes *scratch,
                       int64_t tokens, int64_t outputs, int64_t inputs) {
    const Product p = {matrix, bias, out, tokens, outputs, inputs};
#pragma omp parallel
    {
#pragma omp for
        for (int64_t i = 0; i < inputs; i++) {
            for (int64_t token = 0; token < tokens || token % LANES; token++)
                scratch[token / LANES * inputs + i][token % LANES] = token < tokens ? widen(x[token * inputs + i]) : 0;
        }
#pragma omp for schedule(guided, 8)
        for (int64_t first = 0; first < outputs; first += TRANSPOSED_ROWS) {
            float widened[TRANSPOSED_ROWS][sizeof(element) < sizeof(float) ? inputs : 1];
            const float *rows[TRANSPOSED_ROWS];
            for (int row = 0; row < TRANSPOSED_ROWS; row++)
                rows[row] = floats(row_at(&p, first + row), inputs, widened[row]);
            int64_t token = 0;
            for (; token + LANES < tokens; token += 2 * LANES) transposed_tile(&p, scratch, rows, token, 2, first);
            if (token < tokens) transposed_tile(&p, scratch, rows, token, 1, first);
        }
    }
}
