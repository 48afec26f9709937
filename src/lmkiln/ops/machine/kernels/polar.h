// Muon's Newton-Schulz iteration (Jordan et al., 2024).
// A small matrix stays in one core's cache through all its rounds.

struct Polar {
    Array given, found;  // [count, rows, columns]; `found` has the type that is multiplied.
    Size count, rows, columns, rounds;
    double a, b, c;

    void multiply(Array out, Operand left, Operand right, Size m, Size n, Size k) const {
        Product x = {left, right, out, {}, m, n, k, 0, found.is_short};
        for (Size top = 0; top < m; top += BLOCK_ROWS)
            for (Size at = 0; at < n; at += BLOCK_COLUMNS)
                x.block(top, least(BLOCK_ROWS, m - top), at, least(BLOCK_COLUMNS, n - at), n);
    }

    void normalise(Array from, Array to, Size size) const {
        Floats squares = {};
        for (Size at = 0; at < size; at += LANES) {
            Floats values = load(from, at, size);
            squares += values * values;
        }
        float norm = __builtin_sqrtf(total(squares)), scale = 1 / (norm < 1e-12f ? 1e-12f : norm);
        for (Size at = 0; at < size; at += LANES) store(to, at, size, load(from, at, size) * scale);
    }

    // gram = a + b · gram + c · square
    void polynomial(Array gram, Array square, Size side) const {
        for (Size row = 0; row < side; row++, gram = gram + side, square = square + side)
            for (Size at = 0; at < side; at += LANES) {
                Floats sum = (float)b * load(gram, at, side) + (float)c * load(square, at, side);
                store(gram, at, side, LANE == (int)(row - at) ? sum + (float)a : sum);
            }
    }

    void iterate(Size number) const {
        Size size = rows * columns, side = least(rows, columns), is_wide = rows <= columns;
        float *room = (float *)__builtin_malloc((size + 2 * side * side) * sizeof(float));
        Array square = floats(room), gram = {(square + side * side).start, found.is_short};
        Array turns[2] = {found + number * size, gram + side * side};  // It ends in the first.
        normalise(given + number * size, turns[rounds % 2], size);
        for (Size left = rounds; left > 0; left--) {
            Array x = turns[left % 2], next = turns[1 - left % 2];
            Operand lengthwise = {x, columns, is_wide}, factor = {gram, side, true};
            Operand symmetric = {gram, side, false};  // This way, it is packed without transposing.
            multiply(gram, lengthwise, lengthwise, side, side, size / side);
            multiply(square, factor, symmetric, side, side, side);
            polynomial(gram, square, side);
            if (is_wide)
                multiply(next, factor, {x, columns, false}, rows, columns, side);
            else
                multiply(next, {x, columns, true}, symmetric, rows, columns, side);
        }
        __builtin_free(room);
    }
};

KERNEL(orthogonalise, Polar) {
    for_each(given->count, [=](Size number) { given->iterate(number); });
}
