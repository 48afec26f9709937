// The KV cache: writing to it, and attention to it by few queries, one at a time.

struct Cached {
    Heads q, k, v, out, keys, values;  // A token of the cache is slot · room + position.
    const Size *slots, *positions;     // [rows], and [rows, length].
    Size rows, length, heads, key_heads, size, room, window;
    double scale;

    // A head's size is a multiple of LANES, and a slot has LANES of room after its last token.
    template <bool is_short>
    void attend(Size token, Size head) const {
        Size stop = positions[token] + 1, first = window ? most(0, stop - window) : 0;
        Size count = stop - first, origin = slots[token / length] * room + first, width = size;
        Size key_head = head / (heads / key_heads);
        Array own_keys = {keys.at(origin, key_head).start, is_short};
        Array own_values = {values.at(origin, key_head).start, is_short};
        float *query = scratch(width + count + LANES), *scores = query + width;
        for (Size at = 0; at < width; at += LANES)
            vector(query + at) = load(q.at(token, head) + at) * (float)scale;
        Floats largest = all(HIDDEN), sum = {};
        for (Size key = 0; key < count; key += LANES) {
            for (Size at = 0; at < LANES * width; at += 16 << is_short) {
                __builtin_prefetch((own_keys + (key + LANES) * width + at).start);
                __builtin_prefetch((own_values + key * width + at).start);
            }
            Floats sums[LANES] = {};
            for (Size at = 0; at < width; at += LANES)
                UNROLLED (int n = 0; n < LANES; n++)
                    sums[n] += vector(query + at) * load(own_keys + (key + n) * width + at);
            totals<LANES>(sums, scores + key);
            vector(scores + key) = LANE < (int)(count - key) ? vector(scores + key) : all(HIDDEN);
            largest = larger(vector(scores + key), largest);
        }
        float top = greatest(largest);
        for (Size key = 0; key < count; key += LANES)
            sum += vector(scores + key) = exponential(vector(scores + key) - top);
        float share = 1 / total(sum);
        for (Size at = 0; at < width; at += 4 * LANES) {
            Size from[4];  // Those past the head's end repeat its last vector.
            UNROLLED (int n = 0; n < 4; n++) from[n] = least(at + n * LANES, width - LANES);
            Floats mixed[4] = {};
            for (Size key = 0; key < count; key++)
                UNROLLED (int n = 0; n < 4; n++)
                    mixed[n] += scores[key] * load(own_values + key * width + from[n]);
            UNROLLED (int n = 0; n < 4; n++) store(out.at(token, head) + from[n], mixed[n] * share);
        }
    }
};

KERNEL(cache_write, Cached) {
    Cached x = *given;
    for_rows(x.rows * x.length, 2 * x.key_heads * x.size, [=](Size first, Size stop) {
        Size bytes = x.size << (2 - x.keys.values.is_short);
        for (Size token = first; token < stop; token++) {
            Size place = x.slots[token / x.length] * x.room + x.positions[token];
            for (Size head = 0; head < x.key_heads; head++) {
                __builtin_memcpy(x.keys.at(place, head).start, x.k.at(token, head).start, bytes);
                __builtin_memcpy(x.values.at(place, head).start, x.v.at(token, head).start, bytes);
            }
        }
    });
}

KERNEL(cache_attend, Cached) {
    Size heads = given->heads;
    for_each(given->rows * given->length * heads, [=](Size n) {
        if (given->keys.values.is_short) return given->attend<true>(n / heads, n % heads);
        given->attend<false>(n / heads, n % heads);
    });
}
