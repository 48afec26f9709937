// c = a · b + bias, for [m, k] and [k, n] in either order and type. Sums are in fp32.
//
// Weights are rounded to bf16 as they are packed, and their gradients leave as fp32. So a step
// makes no pass over either just to convert it.

static const Size BLOCK_ROWS = 512, BLOCK_COLUMNS = 256, BLOCK_WORDS = 384;
static const Size CACHE_LINE = 64;
static const Size GROUP = 64;  // Values of an int8 matrix that share a scale.

struct Operand {
    Array values;
    Size step, is_along_k;  // Rows are `step` apart, and run along k or else across it.
    Array scales;           // [rows, groups], if it is in int8. It then runs along k.

    Array at(Size other, Size k) const {
        return values + (is_along_k ? other * step + k : k * step + other);
    }

    float scale(Size row, Size k) const {
        return ((float *)scales.start)[row * ((step + GROUP - 1) / GROUP) + k / GROUP];
    }

    // Fills `padded` values, of which those after `length` are 0.
    void dequantise(Array to, Size row, Size from, Size length, Size padded) const {
        const char *start = at(row, from).start;
        Size done = 0;
        for (; done + LANES <= length; done += LANES)
            store(to + done, from_int8(start + done) * scale(row, from + done));
        for (; done < padded; done += LANES) {
            Floats last = {};
            for (Size n = 0; done + n < length; n++)
                last[n] = (signed char)start[done + n] * scale(row, from + done);
            store(to + done, last);
        }
    }

    // Whether the inner loop can read rows of this length as they are.
    bool has_words(Size length, Size pairs) const {
        return is_along_k && values.is_short == pairs && !((length | step) & pairs);
    }
};

// Asks for a part of an operand a little at a time, so that it arrives while others are multiplied.
struct Prefetch {
    char *row;
    Size step, rows, bytes, each, done = 0;

    Prefetch(Operand x, Size first, Size count, Size from, Size length, Size calls) {
        Size shift = 2 - x.values.is_short;
        row = x.at(first, from).start;
        step = x.step << shift;
        rows = x.is_along_k ? count : length;
        bytes = (x.is_along_k ? length : count) << shift;
        each = count > 0 ? parts(rows * parts(bytes, CACHE_LINE), calls) : 0;
    }

    void some() {
        for (Size n = 0; n < each && rows > 0; n++) {
            __builtin_prefetch(row + done, 0, 2);
            if ((done += CACHE_LINE) >= bytes) done = 0, row += step, rows--;
        }
    }
};

INLINE Size height_at(Size row) { return row % COLUMNS ? LATER_ROWS : FIRST_ROWS; }

// Some of k, of the rows of a and the columns of b, in the form that the inner loop reads.
struct Panels {
    Size pairs, length, words, size;  // Panels are `size` floats apart.
    float *a_panels, *b_panels;
    Operand a;
    bool in_place;  // Whether a is read where it is.

    static Size size_for(Size length, Size pairs) {
        // One vector more, or the panels would all fall in the same sets of the cache.
        return rounded_up((length + pairs) >> pairs, LANES) * COLUMNS + LANES;
    }

    static Size room_for(Size length, Size pairs) {
        return (BLOCK_ROWS + BLOCK_COLUMNS) / COLUMNS * size_for(length, pairs);
    }

    Panels(float *room, Operand x, Size top, Size rows, Size from, Size length, Size pairs)
        : pairs(pairs),
          length(length),
          words((length + pairs) >> pairs),
          size(size_for(length, pairs)),
          a_panels(room),
          b_panels(room + BLOCK_ROWS / COLUMNS * size),
          a{x.at(top, from), x.step, x.is_along_k},
          in_place(a.has_words(length, pairs) && rows >= FIRST_ROWS) {
        if (length && !in_place) pack(a_panels, a, 0, rows, 0);
    }

    void pack(float *panels, Operand x, Size first, Size count, Size from) const {
        if (!x.is_along_k)
            return panels_of_columns(panels, size, x.at(first, from), x.step, count, length, pairs);
        for (Size at = 0; at < count; at += COLUMNS, panels += size) {
            alignas(64) float plain[COLUMNS * BLOCK_WORDS];
            Array rows = x.scales ? Array{(char *)plain, pairs} : x.at(first + at, from);
            Size step = x.scales ? BLOCK_WORDS << pairs : x.step;
            for (Size n = 0; x.scales && n < least(COLUMNS, count - at); n++)
                x.dequantise(rows + n * step, first + at + n, from, length, length);
            panel_of_rows(panels, rows, step, count - at, length, pairs);
        }
    }

    // `count` of the tile's rows are wanted.
    void multiply(Tile &tile, Size row, Size count, Size column) const {
        float *panel = b_panels + column / COLUMNS * size;
        Size height = height_at(row);
        auto loop = (height == FIRST_ROWS ? multiplier<FIRST_ROWS> : multiplier<LATER_ROWS>)(pairs);
        if (!in_place) {
            float *strip = a_panels + row / COLUMNS * size + row % COLUMNS;
            return loop(tile, strip, 1, COLUMNS, panel, COLUMNS, words);
        }
        Size overlap = height - count;  // A last strip that is short takes rows of the one before.
        float *strip = (float *)a.at(row - overlap, 0).start;
        loop(tile, strip, a.step >> pairs, 1, panel, COLUMNS, words);
        if (overlap) __builtin_memmove(tile.sums, tile.sums + overlap, count * sizeof *tile.sums);
    }
};

INLINE void add(Tile &tile, const Tile &other) {
    UNROLLED (int n = 0; n < 2 * FIRST_ROWS; n++)
        tile.sums[n / 2][n % 2] += other.sums[n / 2][n % 2];
}

struct Product {
    Operand a, b;
    Array c, bias;
    Size m, n, k, adds, pairs;  // With `adds`, c += a · b.
    Operand thin_a, thin_b;     // A product of low rank, such as LoRA's, that is added to a · b.
    Size rank;

    template <bool is_short>
    void write_whole(const Tile &tile, Size row, Size rows, Size column) const {
        Array line = Array{c.start, is_short} + (row * n + column);
        Floats left = {}, right = {};
        if (bias) left = load(bias + column), right = load(bias + column + LANES);
        for (Size r = 0, step = n, adding = adds; r < rows; r++, line = line + step) {
            if (adding) left = load(line), right = load(line + LANES);
            Floats first = tile.sums[r][0] + left, second = tile.sums[r][1] + right;
            if (is_short)
                vector(line.start) = side_by_side(first, second);
            else
                store(line, first), store(line + LANES, second);
        }
    }

    void write(const Tile &tile, Size row, Size rows, Size column) const {
        if (column + COLUMNS <= n)
            return c.is_short ? write_whole<true>(tile, row, rows, column)
                              : write_whole<false>(tile, row, rows, column);
        for (Size half = 0; half < 2; half++, column += LANES) {
            if (column >= n) return;
            Floats base = bias ? load(bias, column, n) : Floats{};
            for (Size r = 0; r < rows; r++) {
                Array line = c + (row + r) * n;
                store(line, column, n, tile.sums[r][half] + (adds ? load(line, column, n) : base));
            }
        }
    }

    // This thread will probably go on with the block that begins at column `next_left`.
    void block(Size top, Size rows, Size left, Size columns, Size next_left) const {
        Size depth = rounded_up(parts(k, parts(k, BLOCK_WORDS << pairs)), COLUMNS);
        Size main_room = Panels::room_for(depth, pairs), thin_room = Panels::room_for(rank, pairs);
        float *room = scratch(main_room + thin_room + 2 * BLOCK_ROWS * BLOCK_COLUMNS);
        Panels thin(room + main_room, thin_a, top, rows, 0, rank, pairs);
        if (rank) thin.pack(thin.b_panels, thin_b, left, columns, 0);
        for (Size from = 0; from < k; from += depth) {
            Panels main(room, a, top, rows, from, least(depth, k - from), pairs);
            main.pack(main.b_panels, b, left, columns, from);
            bool is_last = from + depth >= k;
            Size first = is_last ? next_left : left, next = is_last ? 0 : from + depth;
            Size tiles = parts(rows, FIRST_ROWS) * parts(columns, COLUMNS);
            Size next_columns = least(columns, n - first);
            Prefetch ahead(b, first, next_columns, next, least(depth, k - next), tiles);
            Tile tile = {}, other = {},
                 *earlier = (Tile *)(room + main_room + thin_room);  // Before `from`.
            for (Size row = 0; row < rows; row += height_at(row))
                for (Size column = 0; column < columns; column += COLUMNS, earlier++) {
                    Size count = least(height_at(row), rows - row);
                    ahead.some();
                    for (Size r = 0; is_last && r < count; r++) {  // Where the tile will go.
                        Array line = c + (top + row + r) * n + left + column;
                        __builtin_prefetch(line.start, 1);
                        __builtin_prefetch((line + LANES).start, 1);
                    }
                    main.multiply(tile, row, count, column);
                    if (from) add(tile, *earlier);
                    if (!is_last) {
                        *earlier = tile;
                        continue;
                    }
                    if (rank) {
                        thin.multiply(other, row, count, column);
                        add(tile, other);
                    }
                    write(tile, top + row, count, left + column);
                }
        }
    }
};

EXPORTED int has_pairs() { return HAS_PAIRS; }

KERNEL(matmul, Product) {
    Product x = *given;
    Size across = parts(x.n, BLOCK_COLUMNS), down = parts(x.m, BLOCK_ROWS);
    // Where a is not packed, narrow blocks cost nothing, and the threads then end together.
    if (x.a.has_words(x.k, x.pairs) && across * down < 8 * threads)
        across = least(parts(8 * threads, down), parts(x.n, 2 * COLUMNS));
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
        Size next_left = (task + 1) % across * columns;
        x.block(top, least(rows, x.m - top), left, least(columns, x.n - left), next_left);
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
