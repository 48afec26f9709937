// Cuts UTF-8 into words, as the regular expressions in fast_bpe.py do; and a table of words.

enum Class { OTHER = 1, LETTER, NUMBER, SPACE, CLASSES = 7, IS_DIGIT = 8 };  // 0 is not known yet.

struct Pattern {
    const Byte *classes;  // By code point.
    Size splits_digits;   // Whether each digit is cut off first.
    Size most_digits;     // In a word, by Llama 3's expression. 0 is GPT-2's.
};

static inline unsigned next_point(const Byte *&at) {
    unsigned first = *at++;
    if (first < 0x80) return first;
    int more = 1 + (first >= 0xe0) + (first >= 0xf0);
    unsigned point = first & 0x3f >> more;
    while (more--) point = point << 6 | (*at++ & 0x3f);
    return point;
}

// The first code point whose class is not known, or -1.
EXPORTED Size first_unknown(const Byte *classes, const Byte *at, Size size) {
    for (const Byte *end = at + size; at < end;)
        if (unsigned point = next_point(at); !classes[point]) return point;
    return -1;
}

struct Scanner {
    const Pattern &pattern;
    const Byte *end;

    int class_at(const Byte *at) const {
        return at < end ? pattern.classes[next_point(at)] & CLASSES : 0;
    }

    const Byte *after_run(const Byte *at, int kind, Size most = -1) const {
        for (const Byte *next = at; at < end && most--; at = next)
            if ((pattern.classes[next_point(next)] & CLASSES) != kind) break;
        return at;
    }

    const Byte *after_contraction(const Byte *at) const {
        if (*at != '\'' || at + 1 >= end) return nullptr;
        Byte fold = pattern.most_digits ? 0x20 : 0;
        Byte first = at[1] | fold, second = at + 2 < end ? at[2] | fold : 0;
        if (first == 's' || first == 't' || first == 'm' || first == 'd') return at + 2;
        if (((first == 'r' || first == 'v') && second == 'e') || (first == 'l' && second == 'l'))
            return at + 3;
        return fold && at[1] == 0xc5 && at[2] == 0xbf ? at + 3 : nullptr;  // The long s.
    }

    // The last space of several goes with the next word.
    const Byte *after_spaces(const Byte *at) const {
        const Byte *stop = after_run(at, SPACE), *last = stop - 1;
        while ((*last & 0xc0) == 0x80) last--;
        return stop == end || last == at ? stop : last;
    }

    static bool ends_line(Byte x) { return x == '\n' || x == '\r'; }

    const Byte *word_end(const Byte *at) const {
        if (const Byte *stop = after_contraction(at)) return stop;
        const Byte *body = at + (*at == ' ');
        int kind = class_at(body);
        if (!pattern.most_digits)
            return kind && kind != SPACE ? after_run(body, kind) : after_spaces(at);
        const Byte *second = at;
        int first = pattern.classes[next_point(second)] & CLASSES;
        if (first == NUMBER) return after_run(at, NUMBER, pattern.most_digits);
        if (first == LETTER || (!ends_line(*at) && class_at(second) == LETTER))
            return after_run(second, LETTER);
        const Byte *stop = after_run(kind == OTHER ? body : at, kind == OTHER ? OTHER : SPACE);
        if (kind == OTHER) {
            while (stop < end && ends_line(*stop)) stop++;
            return stop;
        }
        while (stop > at && !ends_line(stop[-1])) stop--;
        return stop > at ? stop : after_spaces(at);
    }
};

template <class Take>
static void for_words(const Pattern &pattern, const Byte *at, const Byte *end, Take take) {
    while (at < end) {
        Scanner part = {pattern, pattern.splits_digits ? at : end};
        for (const Byte *next = at; part.end < end; part.end = next)
            if (pattern.classes[next_point(next)] & IS_DIGIT) {
                if (part.end == at) part.end = next;
                break;
            }
        for (const Byte *stop; at < part.end; at = stop) take(at, (stop = part.word_end(at)) - at);
    }
}

// Each word has a number.
struct Words {
    struct Entry {
        Size start, size, number;
    };
    List<Byte> bytes;
    List<Entry> entries;
    List<int> slots;  // Indices of the entries, or -1.

    int &slot_of(const Byte *word, Size size) const {
        Bits hash = 0;
        for (Size n = 0; n < size; n++) hash = (hash ^ word[n]) * MULTIPLIER;
        for (hash >>= 24;; hash++) {
            int &slot = slots[hash & (slots.count - 1)];
            if (slot < 0) return slot;
            Entry &entry = entries[slot];
            if (entry.size == size && !__builtin_memcmp(&bytes[entry.start], word, size))
                return slot;
        }
    }

    // A new word's is 0.
    Size &number_of(const Byte *word, Size size) {
        if (2 * entries.count >= slots.count) {
            slots.fill(slots.count ? 4 * slots.count : 1024, -1);
            for (Size n = 0; n < entries.count; n++)
                slot_of(&bytes[entries[n].start], entries[n].size) = n;
        }
        int &slot = slot_of(word, size);
        if (slot < 0) {
            slot = entries.count;
            entries.add({bytes.count, size, 0});
            bytes.reserve(bytes.count + size);
            __builtin_memcpy(&bytes[bytes.count], word, size);
            bytes.count += size;
        }
        return entries[slot].number;
    }
};

EXPORTED Words *new_words() { return (Words *)__builtin_calloc(1, sizeof(Words)); }

EXPORTED void free_words(Words *words) {
    words->bytes.release(), words->entries.release(), words->slots.release();
    __builtin_free(words);
}

EXPORTED void set_word(Words *words, const Byte *word, Size size, Size number) {
    words->number_of(word, size) = number;
}

// The texts lie end to end.
EXPORTED void count_words(
    Words *words, const Pattern *pattern, const Byte *texts, const Size *ends, Size count
) {
    auto add = [=](const Byte *word, Size size) { words->number_of(word, size)++; };
    for (Size n = 0, start = 0; n < count; start = ends[n++])
        for_words(*pattern, texts + start, texts + ends[n], add);
}
