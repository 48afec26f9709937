// Kernels run on the threads of PyTorch, through its stable C interface. So they need no OpenMP.

#define EXPORTED extern "C" __attribute__((visibility("default")))

typedef int (*ParallelFor)(Size first, Size stop, Size grain, void (*)(Size, Size, void *), void *);

static ParallelFor parallel_for;
static __thread int threads = 1;  // Those that the caller's torch uses.

EXPORTED void set_parallel_for(ParallelFor given) { parallel_for = given; }

#define KERNEL(name, Given)                                                                   \
    static void run_##name(const Given *given);                                               \
    EXPORTED void name(const Given *given, int count) { threads = count, run_##name(given); } \
    static void run_##name(const Given *given)

struct Call {
    void (*kernel)(const void *, int);
    const void *given;
};

EXPORTED void call_each(const Call *calls, int threads) {
    for (; calls->kernel; calls++) calls->kernel(calls->given, threads);
}

// Each thread begins with its own run of tasks, so that it finds the rows that it wrote in its
// cache, and then helps the others. No result may depend on which thread takes a task.
static void run_tasks(Size count, void (*task)(void *, Size), void *given) {
    const Size MOST_RUNS = 64;
    struct Work {
        struct alignas(64) {
            Size next, stop;
        } runs[MOST_RUNS];
        Size run_count;
        void (*task)(void *, Size);
        void *given;
    } work;
    Size team = least(count, threads);
    if (team < 2) {
        for (Size number = 0; number < count; number++) task(given, number);
        return;
    }
    work.run_count = least(team, MOST_RUNS), work.task = task, work.given = given;
    for (Size n = 0; n < work.run_count; n++)
        work.runs[n] = {count * n / work.run_count, count * (n + 1) / work.run_count};
    auto take = [](Size thread, Size, void *shared) {
        Work &work = *(Work *)shared;
        for (Size n = 0, number; n < work.run_count; n++) {
            auto &run = work.runs[(thread + n) % work.run_count];
            while ((number = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED)) < run.stop)
                work.task(work.given, number);
        }
    };
    parallel_for(0, team, 1, take, &work);
}

template <class Task>
static void for_each(Size count, Task task) {
    run_tasks(count, [](void *given, Size number) { (*(Task *)given)(number); }, &task);
}

// Calls `task(first, stop)` on blocks of rows that are each worth a thread.
template <class Task>
static void for_rows(Size rows, Size width, Task task) {
    Size each = parts(1 << 14, most(1, width));
    for_each(parts(rows, each), [=](Size n) { task(n * each, least(rows, n * each + each)); });
}

// Memory for so many floats, that begins at a cache line.
struct Room {
    void *block;
    float *start;
    explicit Room(Size count)
        : block(__builtin_malloc(4 * count + 64)), start((float *)rounded_up((Size)block, 64)) {}
    ~Room() { __builtin_free(block); }
};

// This thread's room for so many floats, until it asks again.
static float *scratch(Size count) {
    static __thread char *start;
    static __thread Size held;
    if (count > held) {
        __builtin_free(start);
        start = (char *)__builtin_malloc(4 * (held = count) + 64);
    }
    return (float *)rounded_up((Size)start, 64);
}
