// Text to ids. Each thread remembers the ids of the short words that it has seen.

struct Merge {
    int left, right, rank, merged;  // An empty slot has a rank of -1.
};

struct Model {
    const int *byte_ids;  // -1 for a byte that the vocabulary lacks, which is dropped.
    Merge *merges;        // A hash table.
    Size bits;            // It has 2 to the power of this.
    const Words *whole;   // If there are any, these words are tokens whatever the merges say.

    Merge &merge_of(int left, int right) const {
        for (Bits at = ((Bits)left << 32 | right) * MULTIPLIER >> (64 - bits);; at++) {
            Merge &found = merges[at & ((1ll << bits) - 1)];
            if (found.rank < 0 || (found.left == left && found.right == right)) return found;
        }
    }
};

EXPORTED void set_merges(const Model *model, const Merge *merges, Size count) {
    for (Size n = 0; n < count; n++) model->merge_of(merges[n].left, merges[n].right) = merges[n];
}

struct Merger {
    struct Symbol {
        int id, previous, next, rank, merged;  // The last two are of its merge with the next.
    };
    const Model &model;
    List<Symbol> symbols;
    Heap<Bits> due;  // By rank, and then from the left.

    void look_up(int at) {
        Symbol &symbol = symbols[at];
        symbol.rank = -1;
        if (symbol.next == symbols.count) return;
        Merge &merge = model.merge_of(symbol.id, symbols[symbol.next].id);
        symbol.rank = merge.rank, symbol.merged = merge.merged;
        if (merge.rank >= 0) due.push((Bits)merge.rank << 32 | at);
    }

    // Returns the end of the ids.
    unsigned *encode(const Byte *word, Size size, unsigned *ids) {
        if (int slot = model.whole ? model.whole->slot_of(word, size) : -1; slot >= 0) {
            *ids = model.whole->entries[slot].number;
            return ids + 1;
        }
        symbols.count = 0;
        for (Size n = 0; n < size; n++)
            if (int id = model.byte_ids[word[n]], at = symbols.count; id >= 0)
                symbols.add({id, at - 1, at + 1});
        for (int at = 0; at < symbols.count; at++) look_up(at);
        while (due.count) {
            Bits first = due.pop();
            int at = (int)first;
            Symbol &left = symbols[at];
            if (left.rank != (int)(first >> 32)) continue;
            Symbol &right = symbols[left.next];
            left.id = left.merged, left.next = right.next, right.rank = -1;
            if (left.next < symbols.count) symbols[left.next].previous = at;
            look_up(at);
            if (left.previous >= 0) look_up(left.previous);
        }
        for (int at = 0; at < symbols.count; at = symbols[at].next) *ids++ = symbols[at].id;
        return ids;
    }
};

struct Remembered {
    Bits word[2];  // Up to 15 bytes, and then their number.
    unsigned count, ids[11];
};

// The texts lie end to end, with 16 bytes after the last. `ends` are changed to those of their ids.
EXPORTED void encode(
    const Model *model, const Pattern *pattern, Remembered *memory, Size memory_bits,
    const Byte *texts, Size *ends, Size count, unsigned *ids
) {
    Merger merger = {*model};
    unsigned *next = ids;
    auto take = [&](const Byte *word, Size size) {
        if (size > 15) {
            next = merger.encode(word, size, next);
            return;
        }
        Bits key[2];
        __builtin_memcpy(key, word, 16);
        key[0] &= size < 8 ? (1ull << 8 * size) - 1 : -1;
        key[1] = (size > 8 ? key[1] & ((1ull << 8 * (size - 8)) - 1) : 0) | (Bits)size << 56;
        Remembered &entry =
            memory[(key[0] * MULTIPLIER + key[1]) * MULTIPLIER >> (64 - memory_bits)];
        if (entry.word[0] == key[0] && entry.word[1] == key[1]) {
            __builtin_memcpy(next, entry.ids, sizeof entry.ids);
            next += entry.count;
            return;
        }
        unsigned *first = next;
        next = merger.encode(word, size, next);
        if (next - first > 11) return;
        entry = {{key[0], key[1]}, (unsigned)(next - first)};
        __builtin_memcpy(entry.ids, first, sizeof entry.ids);
    };
    for (Size n = 0, start = 0; n < count; n++) {
        for_words(*pattern, texts + start, texts + ends[n], take);
        start = ends[n];
        ends[n] = next - ids;
    }
    merger.symbols.release(), merger.due.release();
}
