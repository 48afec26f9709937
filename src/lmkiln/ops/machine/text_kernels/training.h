// Learns merges from the counts of words. A merge visits only the places where its pair is.

struct Trainer {
    struct Place {
        int previous, next, pair;  // Of this symbol and the next. Each may be -1.
        unsigned weight;           // The count of its word.
    };
    struct Pair {
        int left, right;
        Size count;
        List<int> places;  // From left to right. Some have another pair by now.
    };
    struct Candidate {
        Size count;
        Bits ids;
        int pair;
        bool operator<(const Candidate &other) const {
            return count != other.count ? count > other.count : ids < other.ids;
        }
    };
    List<Place> places;
    List<Pair> pairs;
    Heap<Candidate> candidates;  // A count here may be more than the pair's.

    // `known` is the pair's index, if that is `earliest` or more.
    void put(int at, int left, int right, int &known, int earliest) {
        if (known < earliest) known = pairs.count, pairs.add({left, right});
        places[at].pair = known;
        pairs[known].count += places[at].weight;
        pairs[known].places.add(at);
    }

    Pair take(int at) {
        Pair &pair = pairs[places[at].pair];
        pair.count -= places[at].weight;
        return pair;
    }

    void offer(int first, int stop, Size least) {
        for (int n = first; n < stop; n++)
            if (Pair &pair = pairs[n]; pair.count >= least)
                candidates.push({pair.count, (Bits)pair.left << 32 | pair.right, n});
            else
                pair.places.release();
    }

    void lay_out(const Words &words, const int *byte_ids) {
        List<int> known;
        known.fill(1 << 16, -1);
        places.reserve(words.bytes.count);
        for (Size n = 0; n < words.entries.count; n++) {
            Words::Entry word = words.entries[n];
            for (int at = word.start, last = at + word.size - 1; at <= last; at++) {
                int previous = at > word.start ? at - 1 : -1;
                places.add({previous, at < last ? at + 1 : -1, -1, (unsigned)word.number});
                const Byte *x = &words.bytes[at];
                if (at < last) put(at, byte_ids[x[0]], byte_ids[x[1]], known[x[0] << 8 | x[1]], 0);
            }
        }
        known.release();
    }

    // `before` and `after` are the pairs of each id with the new one, and of that with each id.
    void merge(int pair, int id, List<int> &before, List<int> &after) {
        List<int> found = pairs[pair].places;
        pairs[pair].places = {};
        for (int n = 0, earliest = pairs.count; n < found.count; n++) {
            if (n + 8 < found.count) __builtin_prefetch(&places[found[n + 8]]);
            int at = found[n];
            if (places[at].pair != pair) continue;
            int previous = places[at].previous, second = places[at].next;
            int next = places[at].next = places[second].next;
            places[at].pair = -1;
            if (previous >= 0) {
                int left = take(previous).left;
                put(previous, left, id, before[left], earliest);
            }
            if (next >= 0) {
                int right = take(second).right;
                put(at, id, right, after[right], earliest);
                places[next].previous = at;
            }
            places[second].pair = -1;
        }
        found.release();
    }
};

// Writes the two ids of each merge, and returns how many there are. The commonest pair comes first,
// or of several the one with the lowest ids. It must have a count of `least`.
EXPORTED Size learn_merges(
    const Words *words, const int *byte_ids, Size first_id, Size most, Size least, int *merges
) {
    Trainer trainer;
    List<int> before, after;
    before.fill(first_id + most, -1), after.fill(first_id + most, -1);
    trainer.lay_out(*words, byte_ids);
    trainer.offer(0, trainer.pairs.count, least);
    Size count = 0;
    while (count < most && trainer.candidates.count) {
        Trainer::Candidate best = trainer.candidates.pop();
        Trainer::Pair pair = trainer.pairs[best.pair];
        if (pair.count != best.count) {
            trainer.offer(best.pair, best.pair + 1, least);
            continue;
        }
        int old = trainer.pairs.count;
        merges[2 * count] = pair.left, merges[2 * count + 1] = pair.right;
        trainer.merge(best.pair, first_id + count++, before, after);
        trainer.offer(old, trainer.pairs.count, least);
    }
    for (Size n = 0; n < trainer.pairs.count; n++) trainer.pairs[n].places.release();
    trainer.places.release(), trainer.pairs.release(), trainer.candidates.release();
    before.release(), after.release();
    return count;
}
