// Hashes the lines of a text, as `_text_cuts` in data/split/blocks.py does.

static inline unsigned turned(unsigned x, int bits) { return x << bits | x >> (32 - bits); }

// XXH32 (Collet, 2012), with a seed of 0.
static unsigned xxh32(const Byte *at, Size size) {
    const unsigned P1 = 2654435761, P2 = 2246822519, P3 = 3266489917, P4 = 668265263,
                   P5 = 374761393;
    const Byte *end = at + size;
    auto next_word = [&] {
        unsigned word;
        __builtin_memcpy(&word, at, 4);
        at += 4;
        return word;
    };
    unsigned hash = P5, lanes[4] = {P1 + P2, P2, 0, 0 - P1};
    while (end - at >= 16)
        for (unsigned &lane : lanes) lane = turned(lane + next_word() * P2, 13) * P1;
    if (size >= 16)
        hash =
            turned(lanes[0], 1) + turned(lanes[1], 7) + turned(lanes[2], 12) + turned(lanes[3], 18);
    for (hash += size; end - at >= 4;) hash = turned(hash + next_word() * P3, 17) * P4;
    while (at < end) hash = turned(hash + *at++ * P5, 11) * P1;
    hash = (hash ^ hash >> 15) * P2;
    hash = (hash ^ hash >> 13) * P3;
    return hash ^ hash >> 16;
}

// These two are as in Python's `splitlines` and `strip`.
static inline bool is_line_end(unsigned x) {
    return (x >= 10 && x <= 13) || (x >= 28 && x <= 30) || x == 0x85 || x == 0x2028 || x == 0x2029;
}

static inline bool is_space(unsigned x) {
    if (x < 0x85) return (x >= 9 && x <= 13) || (x >= 28 && x <= 32);
    return x == 0x85 || x == 0xa0 || x == 0x1680 || (x >= 0x2000 && x <= 0x200a) || x == 0x2028 ||
           x == 0x2029 || x == 0x202f || x == 0x205f || x == 0x3000;
}

// Writes where each line ends, in code points, and whether it is chosen. Returns how many there
// are, or -1 if one is longer than `mean`.
EXPORTED Size choose_lines(const Byte *at, Size size, Size mean, Size *ends, bool *is_chosen) {
    List<Byte> line;
    line.reserve(4 * mean);
    Size count = 0, points = 0;
    for (const Byte *end = at + size; at < end; count++) {
        const Byte *first = nullptr, *stop = nullptr;  // Of what is left when it is stripped.
        Size start = points;
        for (unsigned point = 0; at < end && !is_line_end(point); points++) {
            const Byte *own = at;
            point = next_point(at);
            if (!is_space(point)) first = first ? first : own, stop = at;
            if (point == '\r' && at < end && *at == '\n') at++, points++;
        }
        if (points - start > mean) {
            count = -1;
            break;
        }
        Size length = stop - first;
        for (Size n = 0; n < length; n++) line[n] = first[n] | (first[n] - 65u < 26) << 5;
        ends[count] = points;
        is_chosen[count] = xxh32(line.items, length) < length * ((1ll << 32) / mean);
    }
    line.release();
    return count;
}
