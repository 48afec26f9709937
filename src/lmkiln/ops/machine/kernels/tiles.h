// The inner loop of every matmul: ROWS × COLUMNS sums that stay in registers.
//
// A word is 32 bits along the summed dimension: one fp32, or a pair of bf16.

static const Size ROWS = LANES == 8 ? 4 : 8, COLUMNS = 2 * LANES;

// With AVX2, four rows barely cover the latency of a product. So a matmul takes 16 as 6, 5 and 5.
static const Size FIRST_ROWS = LANES == 8 ? 6 : ROWS, LATER_ROWS = LANES == 8 ? 5 : ROWS;

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
static const bool HAS_PAIRS = true;
#else
static const bool HAS_PAIRS = false;
#endif

struct Tile {
    Floats sums[FIRST_ROWS][2];
};

template <bool pairs>
INLINE Floats add_product(Floats sum, Floats a, Floats b) {
#if defined(__AVX512BF16__)
    if (pairs) {
        asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
    if (pairs) {
        asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
        return sum;
    }
#endif
    return sum + a * b;
}

// sums[r][c] = Σ a[r · a_row + k · a_step] · b[k · b_step + c], over so many words k.
template <bool pairs, int rows>
static __attribute__((noinline)) void multiply_words(
    Tile &tile, const float *a, Size a_row, Size a_step, const float *b, Size b_step, Size words
) {
    Floats sums[rows][2] = {};
    for (; words > 0; words--, a += a_step, b += b_step) {
        Floats left = in_register(vector(b)), right = in_register(vector(b + LANES));
        UNROLLED (int r = 0; r < rows; r++) {
            Floats word = (Floats)(Bits{} + *(const unsigned *)(a + r * a_row));
            sums[r][0] = add_product<pairs>(sums[r][0], word, left);
            sums[r][1] = add_product<pairs>(sums[r][1], word, right);
        }
    }
    UNROLLED (int n = 0; n < 2 * rows; n++) tile.sums[n / 2][n % 2] = sums[n / 2][n % 2];
}

template <int rows = ROWS>
INLINE auto multiplier(bool pairs) {
    return pairs ? multiply_words<HAS_PAIRS, rows> : multiply_words<false, rows>;
}

// Two vectors as one of bf16, the first in its low half.
INLINE Floats side_by_side(Floats first, Floats second) {
#if defined(__AVX512BF16__)
    asm("vcvtne2ps2bf16 %0, %1, %0" : "+v"(first) : "v"(second));
    return first;
#else
    Shorts halves[2] = {shortened(first), shortened(second)};
    return vector(halves);
#endif
}

// Words of two bf16, one from each of two vectors of those: from their low halves, or their high.
template <int half>
INLINE Floats interleaved(Floats first, Floats second) {
    typedef unsigned short Pairs __attribute__((vector_size(4 * LANES)));
#define PAIR(n) half *LANES + n, (half + 2) * LANES + n
#if defined(__clang__)
    return (Floats)__builtin_shufflevector((Pairs)first, (Pairs)second, EACH_LANE(PAIR));
#else
    return (Floats)__builtin_shuffle((Pairs)first, (Pairs)second, Pairs{EACH_LANE(PAIR)});
#endif
}

// Words of two bf16, whose lanes come one from each.
INLINE Floats paired(Floats first, Floats second) {
    return interleaved<0>(side_by_side(first, first), side_by_side(second, second));
}

// COLUMNS values as bf16.
INLINE Floats short_columns(Array x) {
    return x.is_short ? vector(x.start) : side_by_side(vector(x.start), vector((x + LANES).start));
}

// The words from `at` on, of a row of `length` that runs along the summed dimension.
INLINE Floats words_of(Array row, Size at, Size length, bool pairs) {
    if (!pairs) return load(row, at, length);
    if (2 * (at + LANES) <= length) return short_columns(row + 2 * at);
    return side_by_side(load(row, 2 * at, length), load(row, 2 * at + LANES, length));
}

// A panel is [words][COLUMNS], and is 0 where the source ends. This one is of `count` rows of
// `length`, each of which becomes a column. It is written up to a whole vector of words.
static void panel_of_rows(
    float *panel, Array rows, Size step, Size count, Size length, bool pairs
) {
    for (Size half = 0; half < COLUMNS; half += LANES)
        for (Size at = 0; at < (length + pairs) >> pairs; at += LANES) {
            Floats block[LANES];
            bool is_whole = half + LANES <= count && (at + LANES) << pairs <= length;
            if (is_whole && rows.is_short == pairs) {
                UNROLLED (int n = 0; n < LANES; n++)
                    block[n] = vector((float *)(rows + (half + n) * step).start + at);
            } else if (is_whole && pairs) {
                UNROLLED (int n = 0; n < LANES; n++)
                    block[n] = short_columns({(rows + (half + n) * step + 2 * at).start, 0});
            } else {
                for (Size n = 0; n < LANES; n++) {
                    Array row = rows + (half + n) * step;
                    block[n] = half + n < count ? words_of(row, at, length, pairs) : Floats{};
                }
            }
            transpose(block);
            for (Size n = 0; n < LANES; n++) vector(panel + (at + n) * COLUMNS + half) = block[n];
        }
}

// Panels, `size` floats apart, for `count` columns of `length`.
static void panels_of_columns(
    float *panels, Size size, Array rows, Size step, Size count, Size length, bool pairs
) {
    for (Size k = 0; k < length; k += 1 + pairs) {
        Size at = 0;
        float *words = panels + (k >> pairs) * COLUMNS;
        // The same as the last loop, but with nothing to decide.
        for (; pairs && k + 1 < length && at + COLUMNS <= count; at += COLUMNS, words += size) {
            Floats first = short_columns(rows + k * step + at);
            Floats second = short_columns(rows + (k + 1) * step + at);
            vector(words) = interleaved<0>(first, second);
            vector(words + LANES) = interleaved<1>(first, second);
        }
        for (; !pairs && at + COLUMNS <= count; at += COLUMNS, words += size)
            UNROLLED (int n = 0; n < COLUMNS; n += LANES)
                vector(words + n) = load(rows + k * step + at + n);
        for (; at < rounded_up(count, COLUMNS); at += LANES) {
            Floats word = load(rows + k * step, at, count);
            if (pairs)
                word = paired(
                    word, k + 1 < length ? load(rows + (k + 1) * step, at, count) : Floats{}
                );
            vector(panels + at / COLUMNS * size + (k >> pairs) * COLUMNS + at % COLUMNS) = word;
        }
    }
}
