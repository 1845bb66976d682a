// Runs generated CUDA on the CPU: one fiber a thread, each as far as its next barrier, first or last first.
// It is built once, and linked to each kernel.
#include "emulator.h"

#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <tuple>
#include <vector>

Coordinates threadIdx, blockIdx;

namespace emulator {
struct Copy { void *to; const void *from; size_t size, read; };
struct Thread {
    ucontext_t context;
    State state;
    int id, turn;  // of its loops so far
    std::vector<Copy> issued;
    std::deque<std::vector<Copy>> committed;
    uintptr_t offered[6];  // to the rest of its warp
    char stack[1 << 18];
};
using Kernel = void (*)(void *, void *, void *, void *, void *);

static ucontext_t scheduler;
static Thread *current;
static Kernel kernel;
static void **arguments;
static const char *fault;

void require(bool holds, const char *otherwise) { if (!holds) fault = otherwise; }
void wait_in(State state) { current->state = state; swapcontext(&current->context, &scheduler); }
void next_turn() { current->turn++; }
int own_lane() { return current->id % 32; }
uintptr_t *offered_by(int lane) { return (current - own_lane() + lane)->offered; }
static void run_thread() { kernel(arguments[0], arguments[1], arguments[2], arguments[3], arguments[4]); current->state = DONE; }

// A request is what a warp's threads access at one place in the source, in one turn of their loops.
struct Access { int lane; uintptr_t address; size_t bytes; };
static std::map<std::tuple<int, int, int, bool>, std::vector<Access>> requests;
static bool is_counting;
int line;

void note(const void *place, size_t bytes) {
    bool is_shared = place >= __start_shared_memory && place < __stop_shared_memory;
    uintptr_t address = (const char *)place - (is_shared ? __start_shared_memory : nullptr);
    if (is_counting) requests[{current->id / 32, line, current->turn, is_shared}].push_back({current->id % 32, address, bytes});
}

static std::set<uintptr_t> units(const std::vector<Access> &accesses, size_t unit, int first_lane = 0, int lanes = 32) {
    std::set<uintptr_t> found;
    for (auto each : accesses)
        for (size_t i = 0; i < each.bytes && unsigned(each.lane - first_lane) < lanes; i++) found.insert((each.address + i) / unit);
    return found;
}

// Global memory moves in sectors of 32 bytes. Shared memory serves as many threads at once as ask for 128 bytes,
// in as many wavefronts as they need words from one of its 32 banks.
static void count_requests(double *traffic, double weight) {
    for (auto &[key, accesses] : requests) {
        if (!std::get<3>(key)) {
            traffic[0] += weight * units(accesses, 32).size();
            traffic[1] += weight * ((units(accesses, 1).size() + 31) / 32);
            continue;
        }
        for (int first = 0, lanes = std::min<int>(128 / accesses[0].bytes, 32); first < 32; first += lanes) {
            int words[32] = {};
            for (auto word : units(accesses, 4, first, lanes)) words[word % 32]++;
            int wavefronts = *std::max_element(words, words + 32);
            traffic[2] += weight * wavefronts, traffic[3] += weight * (wavefronts > 0);
        }
    }
    requests.clear();
}

static bool release(Thread *first, Thread *end, State barrier) {
    for (Thread *each = first; each < end; each++) if (each->state != barrier) return false;
    for (Thread *each = first; each < end; each++) each->state = READY;
    return true;
}

static void run_block(Thread *threads, int count, Coordinates size, bool backwards) {
    memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
    for (Thread *each = threads; each < threads + count; each++) {
        getcontext(&each->context);
        each->context.uc_stack = {each->stack, 0, sizeof each->stack};
        each->context.uc_link = &scheduler;
        each->state = READY, each->id = each - threads, each->turn = 0;
        each->committed.clear();
        makecontext(&each->context, run_thread, 0);
    }
    do {
        for (int turn = 0, warps = (count + 31) / 32; turn < warps; turn++) {
            int first = 32 * (backwards ? warps - 1 - turn : turn), end = first + 32 < count ? first + 32 : count;
            do {
                for (int lane = first; lane < end; lane++) {
                    unsigned id = backwards ? end - 1 - (lane - first) : lane;
                    threadIdx = {id % size.x, id / size.x % size.y, id / size.x / size.y};
                    current = threads + id;
                    if (current->state == READY) swapcontext(&scheduler, &current->context);
                }
            } while (release(threads + first, threads + end, AT_WARP_BARRIER));
        }
    } while (release(threads, threads + count, AT_BARRIER));
    require(release(threads, threads + count, DONE), "threads wait at different barriers");
}
}  // namespace emulator

// With `sampled`, only so many blocks run, spread over the grid, and their traffic stands for that of all.
extern "C" const char *emulate(emulator::Kernel kernel, void **arguments, unsigned blocks, Coordinates size, int backwards,
                               unsigned sampled, double *traffic) {
    emulator::kernel = kernel, emulator::arguments = arguments, emulator::fault = nullptr, emulator::is_counting = sampled;
    unsigned count = size.x * size.y * size.z, runs = sampled && sampled < blocks ? sampled : blocks;
    auto *threads = new emulator::Thread[count];
    for (unsigned run = 0; run < runs; run++) {
        unsigned block = runs > 1 ? uint64_t(run) * (blocks - 1) / (runs - 1) : 0;
        blockIdx = {backwards ? blocks - 1 - block : block, 0, 0};
        emulator::run_block(threads, count, size, backwards);
        emulator::count_requests(traffic, double(blocks) / runs);
    }
    delete[] threads;
    return emulator::fault;
}

namespace ptx {
// A copy spoils its destination at once, and lands as late as it may.
void cp_async_ca_shared_global(unsigned place, const void *from, size_t size, size_t read) {
    char *to = __start_shared_memory + place;
    require((size == 4 || size == 8 || size == 16) && (place | uintptr_t(from)) % size == 0, "cp.async is misaligned");
    note(to, size);
    if (read) note(from, read);
    memset(to, 0xff, size);
    current->issued.push_back({to, from, size, read});
}
void cp_async_cg_shared_global(unsigned place, const void *from, size_t size, size_t read) {
    require(size == 16, "cp.async.cg copies only 16 bytes");
    cp_async_ca_shared_global(place, from, size, read);
}
void cp_async_commit_group() { current->committed.push_back(std::move(current->issued)), current->issued.clear(); }
void cp_async_wait_group(size_t left) {
    for (; current->committed.size() > left; current->committed.pop_front())
        for (auto copy : current->committed.front()) memcpy(memset(copy.to, 0, copy.size), copy.from, copy.read);
}
}  // namespace ptx
