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
        // One vector more, or the panels would all fall in the same sets of the cache.
        Size size = rounded_up(depth >> pairs, LANES) * COLUMNS + LANES;
        Size a_room = BLOCK_ROWS / COLUMNS * size, b_room = BLOCK_COLUMNS / COLUMNS * size;
        float *a_panels = scratch(a_room + b_room + BLOCK_ROWS * BLOCK_COLUMNS);
        float *b_panels = a_panels + a_room;
        for (Size from = 0; from < k; from += depth) {
            Size length = least(depth, k - from), words = (length + pairs) >> pairs;
            bool has_words = a.values.is_short == pairs && !((length | a.step) & pairs);
            bool in_place = a.is_along_k && has_words && rows % ROWS == 0;
            Size a_row = in_place ? a.step >> pairs : 1, a_step = in_place ? 1 : COLUMNS;
            pack(b_panels, size, b, left, columns, from, length);
            if (!in_place) pack(a_panels, size, a, top, rows, from, length);
            Tile tile, *earlier = (Tile *)(b_panels + b_room);  // The sums before `from`.
            for (Size row = 0; row < rows; row += ROWS) {
                float *strip = a_panels + row / COLUMNS * size + row % COLUMNS, *panel = b_panels;
                if (in_place) strip = (float *)a.at(top + row, from).start;
                for (Size column = 0; column < columns;
                     column += COLUMNS, earlier++, panel += size) {
                    multiplier(pairs)(tile, strip, a_row, a_step, panel, COLUMNS, words);
                    for (Size n = 0; from && n < 2 * ROWS; n++)
                        tile.sums[n / 2][n % 2] += earlier->sums[n / 2][n % 2];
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
#if defined(__AVX512F__)
    return (HAS_PAIRS || !pairs) && __builtin_cpu_is("amd");
#else
    return 0;
#endif
}

KERNEL(matmul, Product) {
    Product x = *given;
    Size across = parts(x.n, BLOCK_COLUMNS), down = parts(x.m, BLOCK_ROWS);
    // Blocks are cut further until the threads can share them evenly, unless they are tiny.
    for (Size tasks; (tasks = across * down) % threads && tasks < 4 * threads;) {
        if (x.m * x.n <= 2048 * tasks) break;
        (x.m / down >= x.n / across ? down : across)++;
    }
    Size rows = rounded_up(parts(x.m, down), COLUMNS);
    Size columns = rounded_up(parts(x.n, across), COLUMNS);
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
                    UNROLLED (int n = 0; n < 4; n++) {
                        Array line = x.b.at(least(column + n, x.n - 1), 0);
                        // The processor's own prefetching begins anew with each row, too late.
                        __builtin_prefetch((line + 4 * x.b.step + at).start, 0, 2);
                        sums[n] += own * load(line, at, x.k);
                    }
                }
                UNROLLED (int n = 0; n < 4; n++) found[n] = total(sums[n]);
                Size count = least(4, x.n - column);
                if (x.bias) found += load(x.bias + column, 0, count);
                store(x.c + row * x.n + column, 0, count, found);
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
        for (Size top = 0; top < s.rows; top += 16)
            for (Size at = part * each; at < least(width, (part + 1) * each); at += LANES) {
                Floats sum = {};
                for (Size row = top; row < least(s.rows, top + 16); row++)
                    sum += load(s.x + row * width, at, width);
                store(s.sums, at, width, load(s.sums, at, width) + sum);
            }
    });
}
