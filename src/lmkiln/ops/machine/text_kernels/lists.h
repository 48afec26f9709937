// A growing list and a heap, of plain values.

#define EXPORTED extern "C" __attribute__((visibility("default")))

typedef __INT64_TYPE__ Size;
typedef __UINT64_TYPE__ Bits;
typedef unsigned char Byte;

static const Bits MULTIPLIER = 0x9e3779b97f4a7c15;

// Its owner calls `release`.
template <class T>
struct List {
    T *items = nullptr;
    Size count = 0, room = 0;

    T &operator[](Size n) const { return items[n]; }

    void reserve(Size wanted) {
        if (wanted <= room) return;
        room = wanted > 2 * room ? wanted : 2 * room;
        items = (T *)__builtin_realloc((void *)items, room * sizeof(T));
        if (!items) __builtin_abort();  // As the library does, out of memory.
    }

    void add(T item) {
        reserve(count + 1);
        items[count++] = item;
    }

    void fill(Size size, T item) {
        reserve(size);
        for (count = 0; count < size; count++) items[count] = item;
    }

    void release() {
        __builtin_free(items);
        *this = {};
    }
};

// The least comes first.
template <class T>
struct Heap : List<T> {
    using List<T>::items, List<T>::count;

    void push(T item) {
        Size at = count;
        this->add(item);
        for (; at && item < items[(at - 1) / 2]; at = (at - 1) / 2) items[at] = items[(at - 1) / 2];
        items[at] = item;
    }

    T pop() {
        T first = items[0], last = items[--count];
        Size at = 0;
        for (Size child; (child = 2 * at + 1) < count; at = child) {
            child += child + 1 < count && items[child + 1] < items[child];
            if (!(items[child] < last)) break;
            items[at] = items[child];
        }
        items[at] = last;
        return first;
    }
};
