// Attention that keeps no scores, and computes none outside the keys that a block of queries sees.
//
// A task is one row and one head of keys. COLUMNS queries lie across two vectors, so that a softmax
// over the keys is a loop and needs no sum across lanes.

struct Heads {
    Array values;
    Size token_step, head_step;

    Array at(Size token, Size head) const { return values + token * token_step + head * head_step; }
};

struct Attention {
    Heads q, k, v, out, out_grad, q_grad, k_grad, v_grad;
    Array log_totals;                   // [heads, queries]
    const int *query_ends, *key_ends;   // Of each row, after a 0.
    const int *first_seen, *stop_seen;  // For each query, counted from its row's first key.
    Array bias, bias_grad;  // [heads, 2 · reach] by reach + query − key, and that for each row.
    Size rows, heads, key_heads, size, reach;
    double scale;
    Dropout dropout;
};

struct AttentionTask : Attention {
    Size row, key_head, first_query, queries, first_key, keys, width;
    float *key_rows, *value_rows, *scores, *spare;              // Rows are `width` apart.
    Size head, start, count, low, high, clear_low, clear_high;  // Of the block of queries in hand.
    Ints firsts[2], stops[2];

    AttentionTask(const Attention &given, Size task)
        : Attention(given), row(task / key_heads), key_head(task % key_heads) {
        first_query = query_ends[row], queries = query_ends[row + 1] - first_query;
        first_key = key_ends[row], keys = key_ends[row + 1] - first_key,
        width = rounded_up(size, COLUMNS);
        Size room = rounded_up(keys, ROWS);
        key_rows = scratch(room * (4 * width + COLUMNS) + 6 * width * COLUMNS);
        value_rows = key_rows + room * width, scores = value_rows + room * width,
        spare = scores + room * COLUMNS;
        copy_rows(key_rows, k.at(first_key, key_head), k.token_step, keys, room);
        copy_rows(value_rows, v.at(first_key, key_head), v.token_step, keys, room);
    }

    void copy_rows(float *copy, Array source, Size step, Size real, Size room) const {
        for (Size n = 0; n < room; n++)
            for (Size at = 0; at < width; at += LANES)
                *(Floats *)(copy + n * width + at) =
                    n < real ? load(source + n * step, at, size) : Floats{};
    }

    template <class Work>
    void for_blocks(Work work) {
        Size group = heads / key_heads;
        for (head = key_head * group; head < key_head * group + group; head++)
            for (start = 0; start < queries; start += COLUMNS) {
                count = least(COLUMNS, queries - start), low = clear_high = keys,
                high = clear_low = 0;
                for (Size n = 0; n < COLUMNS; n++) {  // Lanes past the last query repeat it.
                    Size query = first_query + start + least(n, count - 1);
                    Size first = firsts[n / LANES][n % LANES] = first_seen[query];
                    Size stop = stops[n / LANES][n % LANES] = stop_seen[query];
                    low = least(low, first / ROWS * ROWS), high = most(high, stop);
                    clear_low = most(clear_low, first), clear_high = least(clear_high, stop);
                }
                work();
            }
    }

    Array own(Heads x) const { return x.at(first_query + start, head); }
    Array own_totals() const { return log_totals + head * query_ends[rows] + first_query + start; }
    void panel(float *target, Heads x) const {
        panel_of_rows(target, own(x), x.token_step, count, size, false);
    }
    Floats kept(Size key, Size half) const {
        return dropout(
            ((first_key + key) * heads + head) * rounded_up(queries, COLUMNS) + start +
            half * LANES + (row << 32)
        );
    }
    Size bias_at(Size key, Size half) const {
        return 2 * reach * head + reach + start + half * LANES - key;
    }

    // The scores of ROWS keys from `key` on.
    void score(Tile &tile, const float *query_panel, Size key) const {
        multiply<false>(tile, key_rows + key * width, width, 1, query_panel, COLUMNS, size);
        bool is_clear = key >= clear_low && key + ROWS <= clear_high;
        for (Size r = 0; r < ROWS; r++)
            UNROLLED (Size half = 0; half < 2; half++) {
                Floats x = tile.sums[r][half] * (float)scale;
                if (bias) x += load(bias + bias_at(key + r, half));
                int place = key + r;
                tile.sums[r][half] = is_clear ? x
                                     : (place >= firsts[half]) & (place < stops[half])
                                         ? x
                                         : all(HIDDEN);
            }
    }

    // Each query's row of `target` is its factor times the sum of `table`'s rows, weighted by
    // `scores`.
    void mix(Heads target, const float *table, Floats left, Floats right) const {
        for (Size at = 0; at < size; at += LANES) {
            Floats blocks[2][LANES + ROWS];
            for (Size from = 0; from < LANES; from += ROWS) {
                Tile tile;
                multiply<false>(
                    tile, table + low * width + at + from, 1, width, scores + low * COLUMNS,
                    COLUMNS, high - low
                );
                for (Size r = 0; r < ROWS; r++)
                    blocks[0][from + r] = tile.sums[r][0] * left,
                                     blocks[1][from + r] = tile.sums[r][1] * right;
            }
            transpose(blocks[0]), transpose(blocks[1]);
            for (Size n = 0; n < count; n++)
                store(own(target) + n * target.token_step, at, size, blocks[n / LANES][n % LANES]);
        }
    }

    void forward() {
        panel(spare, q);
        Floats largest[2] = {all(HIDDEN), all(HIDDEN)}, sums[2] = {}, *lines = (Floats *)scores;
        for (Size key = low; key < high; key += ROWS) {
            Tile &tile = *(Tile *)(scores + key * COLUMNS);
            score(tile, spare, key);
            UNROLLED (Size n = 0; n < 2 * ROWS; n++)
                largest[n % 2] = larger(tile.sums[n / 2][n % 2], largest[n % 2]);
        }
        for (Size key = low; key < high; key++)
            UNROLLED (Size half = 0; half < 2; half++) {
                Floats weight = exponential(lines[2 * key + half] - largest[half]);
                sums[half] += weight;
                lines[2 * key + half] = dropout.share ? weight * kept(key, half) : weight;
            }
        mix(out, value_rows, 1 / sums[0], 1 / sums[1]);
        for (Size n = 0; n < count; n++)
            ((float *)own_totals().start)[n] =
                largest[n / LANES][n % LANES] + __builtin_logf(sums[n / LANES][n % LANES]);
    }

    // Adds to the gradients of ROWS keys or values: `weights`, [ROWS][COLUMNS], times the queries'
    // rows.
    void spread(float *sums, const float *weights, const float *query_rows) const {
        for (Size at = 0; at < width; at += COLUMNS) {
            Tile tile;
            multiply<false>(tile, weights, COLUMNS, 1, query_rows + at, width, count);
            UNROLLED (Size n = 0; n < 2 * ROWS; n++)
                *(Floats *)(sums + n / 2 * width + at + n % 2 * LANES) += tile.sums[n / 2][n % 2];
        }
    }

    void backward(float *key_sums, float *value_sums) {
        Size room = width * COLUMNS;
        float *q_panel = spare, *grad_panel = spare + room, *q_rows = spare + 2 * room,
              *grad_rows = spare + 3 * room;
        panel(q_panel, q), panel(grad_panel, out_grad), panel(q_rows, out);
        Floats along[2] = {},
               logs[2] = {load(own_totals(), 0, count), load(own_totals(), LANES, count)};
        for (Size n = 0; n < 2 * size; n++)
            along[n % 2] += ((Floats *)grad_panel)[n] * ((Floats *)q_rows)[n];
        for (Size half = 0; half < 2; half++)
            logs[half] = LANE + (int)(half * LANES) < (int)count ? logs[half] : all(-HIDDEN);
        copy_rows(q_rows, own(q), q.token_step, count, count);
        copy_rows(grad_rows, own(out_grad), out_grad.token_step, count, count);
        for (Size key = low; key < high; key += ROWS) {
            Tile weights, &slopes = *(Tile *)(scores + key * COLUMNS);
            score(weights, q_panel, key);
            multiply<false>(slopes, value_rows + key * width, width, 1, grad_panel, COLUMNS, size);
            for (Size r = 0; r < ROWS; r++)
                UNROLLED (Size half = 0; half < 2; half++) {
                    Floats weight = exponential(weights.sums[r][half] - logs[half]);
                    Floats used = weights.sums[r][half] =
                        dropout.share ? weight * kept(key + r, half) : weight;
                    Floats slope = used * slopes.sums[r][half] - weight * along[half];
                    slopes.sums[r][half] = slope * (float)scale;
                    if (bias)
                        *(Floats *)(bias_grad + 2 * reach * heads * row + bias_at(key + r, half))
                             .start += slope;
                }
            spread(value_sums + key * width, (float *)&weights, grad_rows);
            spread(key_sums + key * width, (float *)&slopes, q_rows);
        }
        mix(q_grad, key_rows, all(1), all(1));
    }
};

KERNEL(attention_forward, Attention) {
    for_each(given->rows * given->key_heads, [=](Size number) {
        AttentionTask task(*given, number);
        task.for_blocks([&] { task.forward(); });
    });
}

KERNEL(attention_backward, Attention) {
    for_each(given->rows * given->key_heads, [=](Size number) {
        AttentionTask x(*given, number);
        Size room = rounded_up(x.keys, ROWS) * x.width;
        float *key_sums = x.spare + 4 * x.width * COLUMNS, *value_sums = key_sums + room;
        __builtin_memset(key_sums, 0, 2 * room * sizeof(float));
        x.for_blocks([&] { x.backward(key_sums, value_sums); });
        for (Size key = 0; key < x.keys; key++)
            for (Size at = 0; at < x.size; at += LANES) {
                store(
                    x.k_grad.at(x.first_key + key, x.key_head), at, x.size,
                    *(Floats *)(key_sums + key * x.width + at)
                );
                store(
                    x.v_grad.at(x.first_key + key, x.key_head), at, x.size,
                    *(Floats *)(value_sums + key * x.width + at)
                );
            }
    });
}
