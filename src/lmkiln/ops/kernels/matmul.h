// c = a · b + bias, for [m, k] and [k, n] in either order and type. Sums are in fp32.
//
// Weights are rounded to bf16 as they are packed, and their gradients leave as fp32. So a step
// makes no pass over either just to convert it.

static const Size BLOCK_ROWS = 512, BLOCK_COLUMNS = 256, BLOCK_WORDS = 384;

struct Operand {
    Array values;
    Size step, is_along_k;  // Rows are `step` apart, and run along k or else across it.

    Array at(Size other, Size k) const {
        return values + (is_along_k ? other * step + k : k * step + other);
    }
};

struct Product {
    Operand a, b;
    Array c, bias;
    Size m, n, k, adds, pairs;  // With `adds`, c += a · b.

    void pack(
        float *panels, Size size, Operand x, Size first, Size count, Size from, Size length
    ) const {
        if (!x.is_along_k)
            return panels_of_columns(panels, size, x.at(first, from), x.step, count, length, pairs);
        for (Size at = 0; at < count; at += COLUMNS, panels += size)
            panel_of_rows(panels, x.at(first + at, from), x.step, count - at, length, pairs);
    }

    void write(const Tile &tile, Size row, Size rows, Size column) const {
        for (Size half = 0; half < 2; half++, column += LANES) {
            Floats base = bias ? load(bias, column, n) : Floats{};
            for (Size r = 0; r < rows; r++) {
                Array line = c + (row + r) * n;
                store(line, column, n, tile.sums[r][half] + (adds ? load(line, column, n) : base));
            }
        }
    }

    void block(Size top, Size rows, Size left, Size columns) const {
        Size depth = rounded_up(parts(k, parts(k, BLOCK_WORDS << pairs)), COLUMNS);
        Size size = rounded_up(depth >> pairs, LANES) * COLUMNS +
                    LANES;  // Panels must not share cache sets.
        float *b_panels =
            scratch((BLOCK_ROWS + BLOCK_COLUMNS) / COLUMNS * size + BLOCK_ROWS * BLOCK_COLUMNS);
        float *a_panels = b_panels + BLOCK_COLUMNS / COLUMNS * size;
        for (Size from = 0; from < k; from += depth) {
            Size length = least(depth, k - from), words = (length + pairs) >> pairs;
            bool in_place = a.is_along_k && a.values.is_short == pairs && rows % ROWS == 0 &&
                            !((length | a.step) & pairs);
            pack(b_panels, size, b, left, columns, from, length);
            if (!in_place) pack(a_panels, size, a, top, rows, from, length);
            Tile *earlier = (Tile *)(a_panels + BLOCK_ROWS / COLUMNS * size), tile;
            for (Size row = 0; row < rows; row += ROWS) {
                float *strip = in_place ? (float *)a.at(top + row, from).start
                                        : a_panels + row / COLUMNS * size + row % COLUMNS;
                for (Size column = 0; column < columns; column += COLUMNS, earlier++) {
                    (pairs ? multiply<true>
                           : multiply<false>)(tile, strip, in_place ? a.step >> pairs : 1,
                                              in_place ? 1 : COLUMNS,
                                              b_panels + column / COLUMNS * size, COLUMNS, words);
                    for (Size r = 0; from && r < ROWS; r++)
                        tile.sums[r][0] += earlier->sums[r][0],
                            tile.sums[r][1] += earlier->sums[r][1];
                    if (from + length < k)
                        *earlier = tile;
                    else
                        write(tile, top + row, least(ROWS, rows - row), left + column);
                }
            }
        }
    }
};

extern "C" int multiplies(int pairs) {
#if defined(__AVX512BF16__)
    return __builtin_cpu_is("amd");
#elif defined(__AVX512F__)
    return !pairs && __builtin_cpu_is("amd");
#else
    return 0;
#endif
}

KERNEL(matmul, Product) {
    Product x = *given;
    Size across = parts(x.n, BLOCK_COLUMNS), down = parts(x.m, BLOCK_ROWS);
    while ((across * down < threads || (across * down % threads && across * down < 4 * threads)) &&
           x.m * x.n / across / down > 2048)
        (x.m / down >= x.n / across ? down : across)++;
    Size rows = rounded_up(parts(x.m, down), COLUMNS),
         columns = rounded_up(parts(x.n, across), COLUMNS);
    across = parts(x.n, columns);
    for_each(across * parts(x.m, rows), [=](Size task) {
        Size top = task / across * rows, left = task % across * columns;
        x.block(top, least(rows, x.m - top), left, least(columns, x.n - left));
    });
}

// The same for a few rows of a, as in generation, where reading b once is all the work. Both run
// along k.
KERNEL(matvec, Product) {
    Product x = *given;
    for_rows(parts(x.n, 4), 4 * x.k, [=](Size first, Size stop) {
        for (Size column = 4 * first; column < 4 * stop; column += 4)
            for (Size row = 0; row < x.m; row++) {
                Floats sums[4] = {}, found = {};
                for (Size at = 0; at < x.k; at += LANES) {
                    Floats own = load(x.a.at(row, 0), at, x.k);
                    UNROLLED (int n = 0; n < 4; n++)
                        sums[n] += own * load(x.b.at(least(column + n, x.n - 1), 0), at, x.k);
                }
                UNROLLED (int n = 0; n < 4; n++) found[n] = total(sums[n]);
                Size count = least(4, x.n - column);
                store(
                    x.c + row * x.n + column, 0, count,
                    x.bias ? found + load(x.bias + column, 0, count) : found
                );
            }
    });
}

// The sum of the rows, for the gradient of a bias.
struct Sum {
    Array x, sums;
    Size rows, width;
};

KERNEL(add_rows, Sum) {
    Size width = given->width, each = rounded_up(parts(width, threads), COLUMNS);
    for_each(parts(width, each), [=](Size part) {
        Sum s = *given;
        for (Size row = 0; row < s.rows; row++)
            for (Size at = part * each; at < least(width, part * each + each); at += LANES)
                store(
                    s.sums, at, width, load(s.sums, at, width) + load(s.x + row * width, at, width)
                );
    });
}
