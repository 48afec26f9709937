// The product for few rows of a, as in generation. All operands run along k, and b is not packed:
// each of its rows is read from memory once, and gives a dot product with each row of a.

static const int TOGETHER = LANES == 16 ? 4 : 2;  // Rows of a, which meet 4 of b.

// A row as whole vectors of words, with zeros after its end.
static void copy_words(float *copy, Operand x, Size row, Size length, Size pairs) {
    Size words = (length + pairs) >> pairs;
    if (x.scales) {
        Array values = {(char *)copy, pairs};
        x.dequantise(values, row, 0, length, rounded_up(words, LANES) << pairs);
        return;
    }
    for (Size at = 0; at < words; at += LANES)
        vector(copy + at) = words_of(x.at(row, 0), at, length, pairs);
}

struct FewRows : Product {
    Size words, row_words;  // Of a · b, and with those of the low-rank product after them.
    float *own;             // [m, up to a whole number of TOGETHER][row_words]: a and thin_a.

    void copy_row(float *copy, Operand x, Operand thin, Size row) const {
        copy_words(copy, x, row, k, pairs);
        if (rank) copy_words(copy + words, thin, row, rank, pairs);
    }

    // The processor's own prefetching begins anew with each page, too late.
    void prefetch(Size column, Size first, Size stop) const {
        char *row = b.at(column, 0).start;
        for (Size at = first; at < stop; at += CACHE_LINE) __builtin_prefetch(row + at, 0, 2);
    }

    // One row of a in fp32, and b as it is stored. Each quarter of b is one long stream, which the
    // processor fetches best. It gives LANES columns of c from each.
    template <int narrowing>
    void stream(Size first, Size quarter) const {
        Floats found[4];
        for (Size lane = 0; lane < LANES; lane++) {
            Size rows[4];
            UNROLLED (int r = 0; r < 4; r++) rows[r] = least(r * quarter + first + lane, n - 1);
            Floats sums[4] = {};
            for (Size from = 0; from < k; from += GROUP) {
                Floats group[4] = {};
                UNROLLED (int at = 0; at < GROUP; at += LANES) {
                    Floats values = in_register(vector(own + from + at));
                    UNROLLED (int r = 0; r < 4; r++) {
                        Array x = Array{b.values.start, narrowing} + (rows[r] * k + from + at);
                        if ((at << (2 - narrowing)) % CACHE_LINE == 0)
                            __builtin_prefetch(x.start + 1024);
                        group[r] += (narrowing == 2 ? from_int8(x.start) : load(x)) * values;
                    }
                }
                UNROLLED (int r = 0; r < 4; r++)
                    sums[r] += narrowing == 2 ? group[r] * b.scale(rows[r], from) : group[r];
            }
            float four[4];
            totals<4>(sums, four);
            UNROLLED (int r = 0; r < 4; r++) found[r][lane] = four[r];
        }
        for (Size r = 0, at = first; r < 4 && at < n; r++, at += quarter)
            store(c, at, n, found[r] + (bias ? load(bias, at, n) : Floats{}));
    }

    template <bool in_pairs>
    void multiply(float *found, const float *rows, const float *lines, Size step) const {
        Floats sums[TOGETHER * 4] = {};
        for (Size at = 0; at < row_words; at += LANES) {
            Floats values[TOGETHER];
            UNROLLED (int r = 0; r < TOGETHER; r++)
                values[r] = in_register(vector(rows + r * row_words + at));
            UNROLLED (int n = 0; n < 4; n++) {
                Floats weights = in_register(vector(lines + n * step + at));
                UNROLLED (int r = 0; r < TOGETHER; r++)
                    sums[4 * r + n] = add_product<in_pairs>(sums[4 * r + n], values[r], weights);
            }
        }
        totals<TOGETHER * 4>(sums, found);
    }

    // Four columns of c, for all rows. Those of `found` are LANES apart.
    void four_columns(float *found, float *copies, Size column) const {
        bool is_whole = column + 4 <= n;
        const float *lines = (float *)b.at(column, 0).start;
        Size step = b.step >> pairs;
        if (!is_whole || rank || !b.has_words(k, pairs) || k != words << pairs) {
            for (Size at = 0; at < 4; at++)
                copy_row(copies + at * row_words, b, thin_b, least(column + at, n - 1));
            lines = copies, step = row_words;
        }
        Size next = 4 * b.step << (2 - b.values.is_short), each = parts(next, parts(m, TOGETHER));
        for (Size top = 0, asked = 0; top < m; top += TOGETHER, asked += each) {
            prefetch(column + 8, asked, asked + each);
            float sums[TOGETHER * 4];
            pairs ? multiply<true>(sums, own + top * row_words, lines, step)
                  : multiply<false>(sums, own + top * row_words, lines, step);
            UNROLLED (int r = 0; r < TOGETHER; r++)
                __builtin_memcpy(found + (top + r) * LANES, sums + 4 * r, 4 * sizeof(float));
        }
    }
};

KERNEL(matvec, Product) {
    FewRows x = {*given};
    bool streams = x.m == 1 && !x.rank && x.k % GROUP == 0 && x.b.step == x.k;
    x.pairs = HAS_PAIRS && x.pairs && !streams;
    x.words = rounded_up((x.k + x.pairs) >> x.pairs, LANES);
    x.row_words = x.words + rounded_up((x.rank + x.pairs) >> x.pairs, LANES);
    Size rows = rounded_up(x.m, TOGETHER);
    Room room(rows * x.row_words);
    x.own = room.start;
    for (Size row = 0; row < rows; row++)
        x.copy_row(x.own + row * x.row_words, x.a, x.thin_a, least(row, x.m - 1));
    if (streams) {
        Size count = parts(x.n, 4 * LANES), narrowing = x.b.values.is_short;
        return for_rows(count, LANES * x.k, [=](Size first, Size stop) {
            for (Size at = first * LANES, quarter = count * LANES; at < stop * LANES; at += LANES)
                narrowing == 2 ? x.stream<2>(at, quarter)
                : narrowing    ? x.stream<1>(at, quarter)
                               : x.stream<0>(at, quarter);
        });
    }
    for_rows(parts(x.n, LANES), LANES * x.k / 4, [=](Size first, Size stop) {
        float *found = scratch(rows * LANES + 4 * x.row_words);
        for (Size column = first * LANES; column < stop * LANES; column += LANES) {
            for (Size at = 0; at < LANES && column + at < x.n; at += 4)
                x.four_columns(found + at, found + rows * LANES, column + at);
            Floats base = x.bias ? load(x.bias, column, x.n) : Floats{};
            for (Size row = 0; row < x.m; row++)
                store(x.c + row * x.n, column, x.n, vector(found + row * LANES) + base);
        }
    });
}
