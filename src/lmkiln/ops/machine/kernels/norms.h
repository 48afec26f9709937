// LayerNorm, and RMSNorm, which has no bias and does not centre. A head may be rotated after it.

struct Norm {
    Array x, weight, bias, y, y_grad, x_grad, weight_grad, bias_grad;
    Array sums;      // [blocks, 2, width]: each block's part of the gradients of weight and bias.
    Array cos, sin;  // [positions, width / 2]. Row n is at position n / heads, modulo those.
    Size rows, width, blocks, heads, positions;
    double eps;

    // Leaves the row's centred values in `unit`, and returns what scales them to unit size.
    __attribute__((always_inline)) float normalise(Size row, Array unit) const {
        Floats sum = {}, squares = {};
        for (Size at = 0; bias && at < width; at += LANES) sum += load(x + row * width, at, width);
        float mean = bias ? total(sum) / width : 0;
        for (Size at = 0; at < width; at += LANES) {
            Floats centred = load(x + row * width, at, width);
            if (bias) centred = LANE < (int)(width - at) ? centred - mean : Floats{};
            squares += centred * centred;
            store(unit + at, centred);
        }
        return weight ? 1 / __builtin_sqrtf(total(squares) / width + (float)eps) : 1;
    }

    inline Floats gain(Size at) const { return weight ? load(weight, at, width) : all(1); }

    // Rotates each pair (i, i + width / 2) by its angle, or with a `sign` of -1, back.
    __attribute__((always_inline)) void rotate(Size row, Array from, Array to, float sign) const {
        Size half = width / 2, angles = row / heads % positions * half;
        for (Size at = 0; at < half; at += LANES) {
            Floats first = load(from, at, half), second = load(from + half, at, half);
            Floats c = load(cos + angles, at, half), s = sign * load(sin + angles, at, half);
            store(to, at, half, first * c - second * s);
            store(to + half, at, half, second * c + first * s);
        }
    }
};

KERNEL(norm_forward, Norm) {
    for_rows(given->rows, given->width, [=](Size first, Size stop) {
        Norm n = *given;
        Array unit = floats(scratch(n.width + LANES));
        for (Size row = first; row < stop; row++) {
            float scale = n.normalise(row, unit);
            Array y = n.y + row * n.width;
            for (Size at = 0; at < n.width; at += LANES) {
                Floats scaled = load(unit + at) * scale * n.gain(at);
                if (n.bias) scaled += load(n.bias, at, n.width);
                store(n.cos ? unit : y, at, n.width, scaled);
            }
            if (n.cos) n.rotate(row, unit, y, 1);
        }
    });
}

KERNEL(norm_backward, Norm) {
    for_each(given->blocks, [=](Size block) {
        Norm n = *given;
        Size width = n.width, room = rounded_up(width, LANES), each = parts(n.rows, n.blocks);
        Array unit = floats(scratch(4 * room)), turned = unit + room;
        Array weight_sums = turned + room, bias_sums = weight_sums + room;
        __builtin_memset(weight_sums.start, 0, 2 * room * sizeof(float));
        for (Size row = block * each; row < least(n.rows, (block + 1) * each); row++) {
            float scale = n.normalise(row, unit);
            if (n.cos) n.rotate(row, n.y_grad + row * width, turned, -1);
            Array slopes = n.cos ? turned : n.y_grad + row * width;
            Floats sum = {}, along = {};
            for (Size at = 0; at < width; at += LANES) {
                Floats slope = load(slopes, at, width), gain = n.gain(at);
                Floats product = slope * load(unit + at) * scale;
                store(weight_sums + at, load(weight_sums + at) + product);
                if (n.bias) store(bias_sums + at, load(bias_sums + at) + slope);
                sum += slope * gain;
                along += product * gain;
            }
            float mean = n.bias ? total(sum) / width : 0;
            float share = n.weight ? total(along) / width * scale : 0;
            for (Size at = 0; at < width; at += LANES) {
                Floats slope = load(slopes, at, width) * n.gain(at) - mean;
                store(n.x_grad + row * width, at, width, (slope - load(unit + at) * share) * scale);
            }
        }
        for (Size at = 0; at < width; at += LANES) {
            store(n.sums + 2 * block * width, at, width, load(weight_sums + at));
            store(n.sums + (2 * block + 1) * width, at, width, load(bias_sums + at));
        }
    });
    Array totals[2] = {given->weight_grad, given->bias_grad};
    for (Size kind = 0, width = given->width; kind < 2; kind++)
        for (Size at = 0; totals[kind] && at < width; at += LANES) {
            Floats sum = {};
            for (Size block = 0; block < given->blocks; block++)
                sum += load(given->sums + (2 * block + kind) * width, at, width);
            store(totals[kind], at, width, sum);
        }
}
