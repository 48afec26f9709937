// The optimizers, each over all its weights in one call. Weights and their state are fp32.

// Calls `task(tensor, first, stop, number)` on blocks of the values of a list of tensors.
template <class Tensor, class Task>
static void for_blocks(const Tensor *tensors, Size count, Size each, Task task) {
    Size blocks = 0;
    for (Size n = 0; n < count; n++) blocks += parts(tensors[n].size, each);
    for_each(blocks, [=](Size number) {
        const Tensor *tensor = tensors;
        Size block = number;
        for (; block >= parts(tensor->size, each); tensor++) block -= parts(tensor->size, each);
        task(*tensor, block * each, least(tensor->size, block * each + each), number);
    });
}

static const Size BLOCK_VALUES = 1 << 16;

struct Gradients {
    Array norm;
    Size count;
    struct Tensor {
        Array values;
        Size size;
    } tensors[];
};

KERNEL(gradient_norm, Gradients) {
    Size blocks = 0;
    for (Size n = 0; n < given->count; n++) blocks += parts(given->tensors[n].size, BLOCK_VALUES);
    float *sums = scratch(blocks);
    auto add_up = [=](Gradients::Tensor x, Size first, Size stop, Size number) {
        Floats squares[4] = {};
        for (Size at = first; at < stop; at += 4 * LANES)
            UNROLLED (int n = 0; n < 4; n++) {
                Floats values = load(x.values, at + n * LANES, stop);
                squares[n] += values * values;
            }
        sums[number] = total(squares[0] + squares[1] + (squares[2] + squares[3]));
    };
    for_blocks(given->tensors, given->count, BLOCK_VALUES, add_up);
    double sum = 0;
    for (Size n = 0; n < blocks; n++) sum += sums[n];
    *(float *)given->norm.start = __builtin_sqrt(sum);
}

// AdamW (Loshchilov and Hutter, 2019). It counts the step too.
struct Adam {
    double lr, beta1, beta2, eps, weight_decay, divisor;
    Size count;
    struct Tensor {
        Array weight, gradient, mean, square, step;
        Size size;
    } tensors[];
};

// The C library's would need a newer glibc than PyTorch does.
static double power(double base, Size exponent) {
    double result = 1;
    for (; exponent > 0; exponent /= 2, base *= base) result *= exponent % 2 ? base : 1;
    return result;
}

KERNEL(adamw, Adam) {
    for (Size n = 0; n < given->count; n++) ++*(float *)given->tensors[n].step.start;
    auto update = [=](Adam::Tensor x, Size first, Size stop, Size) {
        Size step = *(float *)x.step.start;
        float lr = given->lr / (1 - power(given->beta1, step));
        float unbiasing = 1 / __builtin_sqrt(1 - power(given->beta2, step));
        float gain1 = 1 - given->beta1, gain2 = 1 - given->beta2, beta2 = given->beta2;
        float kept = 1 - given->lr * given->weight_decay, scale = 1 / given->divisor;
        float eps = given->eps;
        Array weights = floats((float *)x.weight.start), means = floats((float *)x.mean.start);
        Array squares = floats((float *)x.square.start);
        for (Size at = first; at < stop; at += LANES) {
            Floats gradient = load(x.gradient, at, stop) * scale, mean = load(means, at, stop);
            Floats square = load(squares, at, stop) * beta2 + gain2 * gradient * gradient;
            mean += (gradient - mean) * gain1;
            Floats change = lr * mean / (square_root(square) * unbiasing + eps);
            store(weights, at, stop, load(weights, at, stop) * kept - change);
            store(means, at, stop, mean);
            store(squares, at, stop, square);
        }
    };
    for_blocks(given->tensors, given->count, BLOCK_VALUES / 4, update);
}

// Muon's Newton-Schulz iteration (Jordan et al., 2024).
// A small matrix stays in one core's cache through all its rounds.
struct NewtonSchulz {
    Size pairs, rounds;
    double a, b, c;

    void multiply(Array out, Operand left, Operand right, Size m, Size n, Size k) const {
        Product x = {left, right, out, {}, m, n, k, 0, pairs};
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

    // `found` has the type that is multiplied.
    void iterate(Array given, Array found, Size rows, Size columns) const {
        Size size = rows * columns, side = least(rows, columns), is_wide = rows <= columns;
        Room room(size + 2 * side * side);
        Array square = floats(room.start);
        Array gram = {(square + side * side).start, pairs};
        Array turns[2] = {found, gram + side * side};  // It ends in the first.
        normalise(given, turns[rounds % 2], size);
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
    }
};

struct Polar {
    NewtonSchulz iteration;
    Array given, found;  // [count, rows, columns]
    Size count, rows, columns;
};

KERNEL(orthogonalise, Polar) {
    for_each(given->count, [=](Size number) {
        Polar x = *given;
        Size first = number * x.rows * x.columns;
        x.iteration.iterate(x.given + first, x.found + first, x.rows, x.columns);
    });
}

// Nesterov momentum, that iteration, and the step.
struct Muon {
    NewtonSchulz iteration;
    double lr, momentum, weight_decay, divisor;
    Size count;
    struct Matrix {
        Array weight, gradient, mean;
        Size rows, columns;
        double scale;
    } matrices[];
};

KERNEL(muon, Muon) {
    for_each(given->count, [=](Size number) {
        Muon::Matrix x = given->matrices[number];
        Size size = x.rows * x.columns, padded = rounded_up(size, 16);
        Room room(2 * padded);
        Array update = floats(room.start);
        Array found = {(update + padded).start, given->iteration.pairs};
        float momentum = given->momentum, gain = 1 - given->momentum, scale = 1 / given->divisor;
        for (Size at = 0; at < size; at += LANES) {
            Floats gradient = load(x.gradient, at, size) * scale, mean = load(x.mean, at, size);
            mean += (gradient - mean) * gain;
            store(x.mean, at, size, mean);
            store(update + at, gradient + (mean - gradient) * momentum);
        }
        given->iteration.iterate(update, found, x.rows, x.columns);
        float kept = 1 - given->lr * given->weight_decay, lr = given->lr * x.scale;
        for (Size at = 0; at < size; at += LANES)
            store(x.weight, at, size, load(x.weight, at, size) * kept - lr * load(found, at, size));
    });
}
