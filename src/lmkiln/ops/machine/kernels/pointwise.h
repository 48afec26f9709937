// Activations, dropout and residual sums, each in one pass; and the softmax of the loss.

enum Curve { SILU, GELU_TANH, GELU_ERF, RELU };

// Every activation here is x · gate(x). Returns the gate, and sets the slope of the whole.
template <Curve curve>
INLINE Floats gate(Floats x, Floats &slope) {
    if (curve == RELU) return slope = x > 0 ? all(1) : Floats{};
    if (curve == GELU_ERF) {  // Abramowitz and Stegun, 26.2.17: within 7.5e-8.
        Floats t = 1 / (1 + 0.2316419f * larger(x, -x));
        Floats series = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
        series = t * (0.319381530f + t * (-0.356563782f + t * series));
        Floats density = 0.39894228f * exponential(-0.5f * x * x);
        Floats share = x > 0 ? 1 - density * series : density * series;
        slope = share + x * density;
        return share;
    }
    // (1 + tanh u) / 2 is sigmoid 2u.
    Floats inner = curve == SILU ? x : x * (1.59576912f + 0.07135481f * x * x);
    Floats inner_slope = curve == SILU ? all(1) : 1.59576912f + 0.21406444f * x * x;
    Floats share = 1 / (1 + exponential(inner > -40 ? -inner : all(40)));
    slope = share + x * share * (1 - share) * inner_slope;
    return share;
}

// y = dropout(curve(x) · other); or with a y_grad, the gradients of x and of other.
struct Activation {
    Array x, other, y, y_grad, x_grad, other_grad;
    Size count, curve;
    Dropout dropout;
};

template <Curve curve, bool backward>
static void activate(const Activation a, Size first, Size stop) {
    for (Size at = first * LANES; at < stop * LANES; at += LANES) {
        Floats x = load(a.x, at, a.count), slope, y = x * gate<curve>(x, slope);
        Floats factor = backward ? load(a.y_grad, at, a.count) : all(1);
        if (a.dropout.share) factor *= a.dropout(at);
        if (a.other) {
            if (backward) store(a.other_grad, at, a.count, factor * y);
            factor *= load(a.other, at, a.count);
        }
        store(backward ? a.x_grad : a.y, at, a.count, factor * (backward ? slope : y));
    }
}

KERNEL(activation, Activation) {
    static void (*const kinds[][2])(Activation, Size, Size) = {
        {activate<SILU, false>, activate<SILU, true>},
        {activate<GELU_TANH, false>, activate<GELU_TANH, true>},
        {activate<GELU_ERF, false>, activate<GELU_ERF, true>},
        {activate<RELU, false>, activate<RELU, true>},
    };
    for_rows(parts(given->count, LANES), LANES, [=](Size first, Size stop) {
        kinds[given->curve][bool(given->y_grad)](*given, first, stop);
    });
}

// y = base + dropout(x). There need be no base.
struct Residual {
    Array base, x, y;
    Size count;
    Dropout dropout;
};

KERNEL(residual, Residual) {
    for_rows(parts(given->count, LANES), LANES, [=](Size first, Size stop) {
        Residual r = *given;
        for (Size at = first * LANES; at < stop * LANES; at += LANES) {
            Floats x = load(r.x, at, r.count);
            if (r.dropout.share) x *= r.dropout(at);
            store(r.y, at, r.count, r.base ? load(r.base, at, r.count) + x : x);
        }
    });
}

// Each row's loss; 0 where its target is negative. With `gradient`, the logits are overwritten with
// theirs, against a target of which the fraction `smoothing` is spread over the whole row.
struct Softmax {
    Array logits, losses;
    const Size *targets;
    Size rows, width, gradient;
    double smoothing;
};

KERNEL(softmax_loss, Softmax) {
    for_rows(given->rows, given->width, [=](Size first, Size stop) {
        Softmax s = *given;
        Array weights = floats(scratch(s.width + LANES));
        for (Size row = first; row < stop; row++) {
            Array logits = s.logits + row * s.width;
            Floats largest = all(HIDDEN), sums = {};
            for (Size at = 0; at < s.width; at += LANES) {
                Floats x = LANE < (int)(s.width - at) ? load(logits, at, s.width) : all(HIDDEN);
                largest = larger(x, largest);
                store(weights + at, x);
            }
            Size target = least(s.targets[row], s.width - 1);
            float top = greatest(largest), own = ((float *)weights.start)[most(0, target)];
            for (Size at = 0; at < s.width; at += LANES) {
                Floats weight = exponential(load(weights + at) - top);
                sums += weight;
                store(weights + at, weight);
            }
            float sum = total(sums), share = target < 0 ? 0 : 1 / sum;
            ((float *)s.losses.start)[row] = target < 0 ? 0 : top - own + __builtin_logf(sum);
            ((float *)weights.start)[most(0, target)] -= sum * (float)(1 - s.smoothing);
            float spread = target < 0 ? 0 : s.smoothing / s.width;
            if (target < s.targets[row]) ((float *)s.losses.start)[row] = __builtin_nanf("");
            for (Size at = 0; s.gradient && at < s.width; at += LANES)
                store(logits, at, s.width, load(weights + at) * share - spread);
        }
    });
}
