// Attention that keeps no scores, and computes none outside the keys that a block of queries sees.
//
// A task is one sequence and one key-value head. COLUMNS queries lie across two vectors, so that a
// softmax over the keys is a loop and needs no sum across lanes.

struct Heads {
    Array values;
    Size token_step, head_step;

    Array at(Size token, Size head) const { return values + token * token_step + head * head_step; }
};

struct Attention {
    Heads q, k, v, out, out_grad, q_grad, k_grad, v_grad;
    Array log_totals;       // [heads, queries]
    const int *query_ends;  // Of each sequence, after a 0.
    const int *key_starts, *key_stops;
    const int *first_seen, *stop_seen;  // For each query, counted from its sequence's first key.
    Array bias, bias_grad;  // [heads, 2 · reach] by reach + query − key, and that per sequence.
    Size rows, heads, key_heads, size, reach;
    double scale;
    Dropout dropout;
};

struct AttentionTask : Attention {
    Size row, key_head, first_query, queries, first_key, keys;
    Size width, room;   // The size of a head, and the number of keys, as whole tiles.
    Size pairs, words;  // Whether it multiplies in bf16, and the words in a head.
    float *key_rows, *value_rows, *key_sums, *value_sums;  // [room][width]
    float *mixed;                                          // Panels of the values, or of the keys.
    float *scores;                                         // [room][COLUMNS]
    float *q_panel, *grad_panel, *q_rows, *grad_rows;      // Each has width · COLUMNS.

    // The block of queries in hand. Some see the keys from low to high, and all see the clear ones.
    Size head, start, count, low, high, clear_low, clear_high;
    Ints firsts[2], stops[2];

    AttentionTask(const Attention &given, Size task) : Attention(given) {
        row = task / key_heads;
        key_head = task % key_heads;
        first_query = query_ends[row];
        queries = query_ends[row + 1] - first_query;
        first_key = key_starts[row];
        keys = key_stops[row] - first_key;
        width = rounded_up(size, COLUMNS);
        room = rounded_up(keys, ROWS);
        pairs = HAS_PAIRS && q.values.is_short;
        words = (size + pairs) >> pairs;
        key_rows = scratch(5 * room * width + (room + 4 * width) * COLUMNS);
        value_rows = key_rows + room * width;
        key_sums = value_rows + room * width;
        value_sums = key_sums + room * width;
        mixed = value_sums + room * width;
        scores = mixed + room * width;
        q_panel = scores + room * COLUMNS;
        grad_panel = q_panel + width * COLUMNS;
        q_rows = grad_panel + width * COLUMNS;
        grad_rows = q_rows + width * COLUMNS;
        copy_rows(key_rows, k);
    }

    void copy_rows(float *copy, Heads x) const {
        for (Size key = 0; key < room; key++, copy += width) {
            Array source = x.at(first_key + key, key_head);
            for (Size at = 0; at < words; at += LANES)
                vector(copy + at) = key < keys ? words_of(source, at, size, pairs) : Floats{};
        }
    }

    void set_mixed(Heads x) const {
        Array source = x.at(first_key, key_head);
        panels_of_columns(mixed, room * COLUMNS, source, x.token_step, size, keys, pairs);
    }

    void for_blocks(void (AttentionTask::*work)()) {
        Size group = heads / key_heads;
        for (head = key_head * group; head < (key_head + 1) * group; head++)
            for (start = 0; start < queries; start += COLUMNS) {
                count = least(COLUMNS, queries - start);
                low = clear_high = keys;
                high = clear_low = 0;
                for (Size n = 0; n < COLUMNS; n++) {  // Lanes past the last query repeat it.
                    Size query = first_query + start + least(n, count - 1);
                    Size first = firsts[n / LANES][n % LANES] = first_seen[query];
                    Size stop = stops[n / LANES][n % LANES] = stop_seen[query];
                    low = least(low, first / ROWS * ROWS);
                    high = most(high, stop);
                    clear_low = most(clear_low, first);
                    clear_high = least(clear_high, stop);
                }
                (this->*work)();
            }
    }

    Array own(Heads x) const { return x.at(first_query + start, head); }

    Array own_totals() const { return log_totals + head * query_ends[rows] + first_query + start; }

    void panel(float *target, Heads x) const {
        panel_of_rows(target, own(x), x.token_step, count, size, pairs);
    }

    void query_rows(float *target, Heads x) const {
        panels_of_columns(target, COLUMNS * COLUMNS, own(x), x.token_step, size, count, pairs);
    }

    // Keeps the weights of ROWS keys for `mix`. As pairs, they take half the room.
    void keep(const Tile &weights, Size key) const {
        float *line = scores + (key >> pairs) * COLUMNS;
        for (Size r = 0; r < ROWS; r += 1 + pairs, line += COLUMNS)
            UNROLLED (Size half = 0; half < 2; half++) {
                Floats first = weights.sums[r][half];
                vector(line + half * LANES) =
                    pairs ? paired(first, weights.sums[r + 1][half]) : first;
            }
    }

    Floats dropped(Floats weights, Size key, Size half) const {
        if (!dropout.share) return weights;
        // Not to COLUMNS, or a run that resumes on another processor would draw other masks.
        Size line = (key * heads + head) * rounded_up(queries, 16);
        return weights * dropout((row << 32) + line + start + half * LANES);
    }

    Size bias_at(Size key, Size half) const {
        return 2 * reach * head + reach + start + half * LANES - key;
    }

    // The scores of ROWS keys from `key` on.
    void score(Tile &tile, Size key) const {
        multiplier(pairs)(tile, key_rows + key * width, width, 1, q_panel, COLUMNS, words);
        bool is_clear = key >= clear_low && key + ROWS <= clear_high;
        for (int r = 0, place = key; r < ROWS; r++, place++)
            UNROLLED (Size half = 0; half < 2; half++) {
                Floats x = tile.sums[r][half] * (float)scale;
                if (bias) x += load(bias + bias_at(place, half));
                if (!is_clear) x = (place >= firsts[half] && place < stops[half]) ? x : HIDDEN;
                tile.sums[r][half] = x;
            }
    }

    // Each query's row of `target` is its factor times the sum of `mixed`, by the weights kept.
    void mix(Heads target, Floats left, Floats right) const {
        Size first = (low >> pairs) * COLUMNS, length = (high - low + pairs) >> pairs;
        for (Size at = 0; at < size; at += LANES) {
            const float *seen = mixed + at / COLUMNS * room * COLUMNS + first + at % COLUMNS;
            Floats blocks[2][LANES + ROWS];
            for (Size from = 0; from < LANES; from += ROWS) {
                Tile tile;
                multiplier(pairs)(tile, seen + from, 1, COLUMNS, scores + first, COLUMNS, length);
                for (Size r = 0; r < ROWS; r++) {
                    blocks[0][from + r] = tile.sums[r][0] * left;
                    blocks[1][from + r] = tile.sums[r][1] * right;
                }
            }
            transpose(blocks[0]);
            transpose(blocks[1]);
            for (Size n = 0; n < count; n++)
                store(own(target) + n * target.token_step, at, size, blocks[n / LANES][n % LANES]);
        }
    }

    void forward() {
        panel(q_panel, q);
        Floats largest[2] = {all(HIDDEN), all(HIDDEN)}, sums[2] = {};
        for (Size key = low; key < high; key += ROWS) {
            Tile &tile = *(Tile *)(scores + key * COLUMNS);
            score(tile, key);
            UNROLLED (Size n = 0; n < 2 * ROWS; n++)
                largest[n % 2] = larger(tile.sums[n / 2][n % 2], largest[n % 2]);
        }
        for (Size key = low; key < high; key += ROWS) {
            Tile used, &tile = *(Tile *)(scores + key * COLUMNS);
            for (Size r = 0; r < ROWS; r++)
                UNROLLED (Size half = 0; half < 2; half++) {
                    Floats weights = exponential(tile.sums[r][half] - largest[half]);
                    sums[half] += weights;
                    used.sums[r][half] = dropped(weights, key + r, half);
                }
            keep(used, key);
        }
        mix(out, 1 / sums[0], 1 / sums[1]);
        float *totals = (float *)own_totals().start;
        for (Size n = 0; n < count; n++)
            totals[n] = largest[n / LANES][n % LANES] + __builtin_logf(sums[n / LANES][n % LANES]);
    }

    // Adds to the gradients of ROWS keys or values: `weights` times a row for each query.
    void spread(float *sums, Tile &weights, const float *panels) const {
        for (Size r = 0; pairs && r < ROWS; r++)
            weights.sums[r][0] = words_of(floats((float *)weights.sums[r]), 0, COLUMNS, true);
        for (Size at = 0; at < width; at += COLUMNS, panels += COLUMNS * COLUMNS) {
            Tile tile;
            Size length = (count + pairs) >> pairs;
            multiplier(pairs)(tile, (float *)&weights, COLUMNS, 1, panels, COLUMNS, length);
            UNROLLED (Size n = 0; n < 2 * ROWS; n++)
                vector(sums + n / 2 * width + at + n % 2 * LANES) += tile.sums[n / 2][n % 2];
        }
    }

    void backward() {
        Floats along[2] = {}, logs[2];  // For each query: out · its gradient, and its log total.
        for (Size n = 0; n < count; n++) {
            Array value = own(out) + n * out.token_step,
                  slope = own(out_grad) + n * out_grad.token_step;
            Floats sum = {};
            for (Size at = 0; at < size; at += LANES)
                sum += load(value, at, size) * load(slope, at, size);
            along[n / LANES][n % LANES] = total(sum);
        }
        for (int half = 0; half < 2; half++) {
            Ints is_real = LANE + half * LANES < (int)count;
            logs[half] = is_real ? load(own_totals(), half * LANES, count) : -HIDDEN;
        }
        panel(q_panel, q);
        panel(grad_panel, out_grad);
        query_rows(q_rows, q);
        query_rows(grad_rows, out_grad);
        float *bias_sums = (float *)bias_grad.start + 2 * reach * heads * row;
        for (Size key = low; key < high; key += ROWS) {
            Tile used, slopes;
            score(used, key);
            multiplier(pairs)(
                slopes, value_rows + key * width, width, 1, grad_panel, COLUMNS, words
            );
            for (Size r = 0; r < ROWS; r++)
                UNROLLED (Size half = 0; half < 2; half++) {
                    Floats weights = exponential(used.sums[r][half] - logs[half]);
                    used.sums[r][half] = dropped(weights, key + r, half);
                    Floats slope =
                        used.sums[r][half] * slopes.sums[r][half] - weights * along[half];
                    slopes.sums[r][half] = slope * (float)scale;
                    if (bias) vector(bias_sums + bias_at(key + r, half)) += slope;
                }
            keep(slopes, key);
            spread(value_sums + key * width, used, grad_rows);
            spread(key_sums + key * width, slopes, q_rows);
        }
        mix(q_grad, all(1), all(1));
    }

    void write_sums(Heads target, float *sums) const {
        for (Size key = 0; key < keys; key++, sums += width)
            for (Size at = 0; at < size; at += LANES)
                store(target.at(first_key + key, key_head), at, size, vector(sums + at));
    }
};

KERNEL(attention_forward, Attention) {
    for_each(given->rows * given->key_heads, [=](Size number) {
        AttentionTask task(*given, number);
        task.set_mixed(task.v);
        task.for_blocks(&AttentionTask::forward);
    });
}

KERNEL(attention_backward, Attention) {
    for_each(given->rows * given->key_heads, [=](Size number) {
        AttentionTask task(*given, number);
        task.set_mixed(task.k);
        task.copy_rows(task.value_rows, task.v);
        __builtin_memset(task.key_sums, 0, 2 * task.room * task.width * sizeof(float));
        task.for_blocks(&AttentionTask::backward);
        task.write_sums(task.k_grad, task.key_sums);
        task.write_sums(task.v_grad, task.value_sums);
    });
}
