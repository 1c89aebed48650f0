/* A stand-in for libcuda.so.1, for tests: the entry point that cuda-bindings looks for, and a GPU made of fibres.
 *
 * The threads of a warp take turns before every write to memory, so that an update which should be atomic gets lost.
 * Each warp runs as far as it can before the next one starts, so that a missing barrier shows. Every fourth warp seems
 * to have diverged, as any may.
 */
#undef _FORTIFY_SOURCE
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

void *(*resolve)(const char *name, int version);

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    *function = strcmp(name, "cuGetProcAddress") ? resolve(name, version) : (void *)cuGetProcAddress_v2;
    if (status) *status = !*function;
    return 0;
}

enum { WARP = 32, MAX_BLOCK = 1024, STACK = 1 << 20, GRANULE = 16, MAX_SHARED = 256 << 10, PATIENCE = 16 };
enum { ILLEGAL_ADDRESS = 700, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716 };
enum State { NEW, RUNNING, IN_WARP_OP, AT_BARRIER, DONE };
enum Use { READ, CACHED_READ, WRITE };

/* The host may not touch `device`. The bytes are in `backing`, and `owners` says which GPU has each granule. */
char *device, *backing, *owners, shared[MAX_SHARED] __attribute__((aligned(64)));
uint64_t device_size, mapped[64][2];

static struct Fibre {
    jmp_buf home, paused;
    char *stack;
    enum State state;
    void *site, *seen_site;
    uint64_t value, seen_value;
    unsigned needed;
} fibres[MAX_BLOCK], *self;
static jmp_buf scheduler;
static void (*kernel)(void *, void *);
static void **arguments;
static unsigned block, blocks, block_size, shared_size, gpu, fault, launch;

void reserve(uint64_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    device = mmap(0, device_size = size, PROT_NONE, flags, -1, 0);
    backing = mmap(0, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    owners = mmap(0, size / GRANULE, PROT_READ | PROT_WRITE, flags, -1, 0);
}

static void pause_as(enum State state) {
    self->state = state;
    if (!_setjmp(self->paused)) _longjmp(scheduler, 1);
}

static void crash(unsigned code) {
    fault = code;
    pause_as(DONE);
}

static void fibre_main(void) {
    if (_setjmp(self->home)) kernel(arguments[0], arguments[1]);
    pause_as(DONE);
}

static void resume(struct Fibre *fibre) {
    self = fibre;
    if (!_setjmp(scheduler)) _longjmp(fibre->state == NEW ? fibre->home : fibre->paused, 1);
}

static void make_fibre(struct Fibre *fibre) {
    ucontext_t context;
    getcontext(&context);
    fibre->stack = mmap(0, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    context.uc_stack = (stack_t){.ss_sp = fibre->stack, .ss_size = STACK};
    makecontext(&context, fibre_main, 0);
    self = fibre;
    if (!_setjmp(scheduler)) setcontext(&context);
}

/* Whether each lane that an op of the warp names has come to it with the same mask, or has ended. */
static int is_complete(struct Fibre *warp, int lanes, struct Fibre *fibre) {
    for (int k = 0; k < WARP; k++) {
        if (!(fibre->needed >> k & 1) || (k < lanes && warp[k].state == DONE)) continue;
        if (k >= lanes || warp[k].state != IN_WARP_OP) return 0;
        if (warp[k].site != fibre->site || warp[k].needed != fibre->needed) return 0;
    }
    return 1;
}

/* Returns whether any op of the warp has taken place. If none can, and no thread can do anything else, it hangs. */
static int complete_ops(struct Fibre *warp, int lanes, int is_idle) {
    unsigned waiting = 0, going = 0;
    for (int k = 0; k < lanes; k++) {
        if (warp[k].state != IN_WARP_OP) continue;
        waiting |= 1u << k;
        if (!(going >> k & 1) && is_complete(warp, lanes, warp + k)) going |= 1u << k | warp[k].needed;
    }
    going &= waiting;
    if (is_idle && waiting && !going) fault = ILLEGAL_INSTRUCTION;
    for (int k = 0; k < lanes; k++) {
        warp[k].seen_site = going >> k & 1 ? warp[k].site : 0, warp[k].seen_value = warp[k].value;
        if (going >> k & 1) warp[k].state = RUNNING;
    }
    return going != 0;
}

/* Until each thread has ended or is at a barrier. An op of the warp waits only so long for lanes that it does not name,
 * since those may be spinning on a lock that it holds.
 */
static void run_warp(struct Fibre *warp, int lanes, int is_backward) {
    for (int busy = 1, turn = 1; busy && !fault; turn++) {
        busy = 0;
        for (int k = 0; k < lanes && !fault; k++) {
            struct Fibre *fibre = warp + (is_backward ? lanes - 1 - k : k);
            if (fibre->state <= RUNNING) resume(fibre), busy = 1;
        }
        if (!busy || turn % PATIENCE == 0) busy |= complete_ops(warp, lanes, !busy);
    }
}

static void run_block(void) {
    int warps = (block_size + WARP - 1) / WARP;
    memset(shared, 0xff, shared_size);
    for (unsigned k = 0; k < block_size; k++) fibres[k].state = NEW;
    for (int round = block, waiting = 1; waiting && !fault; round++) {
        for (int k = 0; k < warps; k++) {
            int first = WARP * (round % 2 ? k : warps - 1 - k), lanes = block_size - first;
            run_warp(fibres + first, lanes < WARP ? lanes : WARP, !(round % 2));
        }
        void *site = 0;
        waiting = 0;
        for (unsigned k = 0; k < block_size; k++) {
            if (fibres[k].state != AT_BARRIER) continue;
            if (waiting && fibres[k].site != site) fault = ILLEGAL_INSTRUCTION;
            site = fibres[k].site, fibres[k].state = RUNNING, waiting = 1;
        }
    }
}

/* The odd blocks run first, upward, and then the even ones, downward. Returns a CUresult. */
unsigned run_grid(void *entry, void **given, unsigned grid, unsigned threads, unsigned shared_bytes, unsigned ordinal) {
    kernel = entry, arguments = given, blocks = grid, block_size = threads, shared_size = shared_bytes;
    gpu = ordinal + 1, fault = 0, launch++;
    for (unsigned k = 0; k < threads; k++)
        if (!fibres[k].stack) make_fibre(fibres + k);
    for (unsigned k = 0; k < grid && !fault; k++) {
        block = k < grid / 2 ? 2 * k + 1 : 2 * (grid - 1 - k);
        run_block();
    }
    return fault;
}

/* What kernels call */

static int within(uint64_t address, void *start, uint64_t size) { return address - (uint64_t)start < size; }

void emulated_pause(void) { pause_as(RUNNING); }

/* The read-only cache need not show what the same launch writes. This remembers the latest accesses of both kinds. */
static void check_cache(uint64_t address, enum Use use) {
    static struct Access { uint64_t address; unsigned launch, use; } latest[1 << 12];
    struct Access *entry = latest + (address * 0x9e3779b97f4a7c15 >> 52);
    if (entry->address == address && entry->launch == launch && entry->use != use) crash(ILLEGAL_ADDRESS);
    *entry = (struct Access){address, launch, use};
}

void *emulated_access(uint64_t address, uint64_t alignment, int is_global, enum Use use) {
    if (address % alignment) crash(MISALIGNED_ADDRESS);
    if (use != READ) check_cache(address, use);
    if (!is_global && within(address, self->stack, STACK)) return (void *)address;
    if (!is_global && within(address, shared, shared_size)) return (void *)address;
    if (within(address, device, device_size) && owners[(address - (uint64_t)device) / GRANULE] == gpu)
        return backing + (address - (uint64_t)device);
    for (int k = 0; k < 64; k++)
        if (within(address, (void *)mapped[k][0], mapped[k][1])) return (void *)address;
    crash(ILLEGAL_ADDRESS);
    return 0;
}

void *emulated_shared_access(uint64_t offset, uint64_t alignment) {
    if (offset >= shared_size) crash(ILLEGAL_ADDRESS);
    return emulated_access((uint64_t)shared + offset, alignment, 0, READ);
}

unsigned emulated_read_ptx_sreg_tid_x(void) { return self - fibres; }
unsigned emulated_read_ptx_sreg_ntid_x(void) { return block_size; }
unsigned emulated_read_ptx_sreg_ctaid_x(void) { return block; }
unsigned emulated_read_ptx_sreg_nctaid_x(void) { return blocks; }
unsigned emulated_read_ptx_sreg_laneid(void) { return (self - fibres) % WARP; }
unsigned emulated_read_ptx_sreg_lanemask_lt(void) { return (1u << emulated_read_ptx_sreg_laneid()) - 1; }
unsigned emulated_read_ptx_sreg_lanemask_gt(void) { return -2u << emulated_read_ptx_sreg_laneid(); }
void emulated_membar_gl(void) {}

void emulated_barrier_sync(unsigned number) {
    self->site = __builtin_return_address(0);
    pause_as(AT_BARRIER);
}

static struct Fibre *lane(unsigned number) { return fibres + (self - fibres) / WARP * WARP + number; }

/* Wait for the lanes in a mask, which must name this one. */
static void meet(void *site, uint64_t value, unsigned needed) {
    if (!(needed >> emulated_read_ptx_sreg_laneid() & 1)) crash(ILLEGAL_INSTRUCTION);
    self->site = site, self->value = value, self->needed = needed;
    pause_as(IN_WARP_OP);
}

static int took_part(unsigned mask, unsigned number) {
    return mask >> number & 1 && lane(number) < fibres + block_size && lane(number)->seen_site == self->site;
}

static unsigned lanes_with(unsigned mask, uint64_t value) {
    unsigned found = 0;
    for (unsigned k = 0; k < WARP; k++) found |= (unsigned)(took_part(mask, k) && lane(k)->seen_value == value) << k;
    return found;
}

unsigned emulated_activemask(void) {
    unsigned own = emulated_read_ptx_sreg_laneid(), has_diverged = (block + (self - fibres) / WARP) % 4 == 3;
    unsigned part = has_diverged && own % 3;
    meet(__builtin_return_address(0), part, 1u << own);
    return lanes_with(~0u, part);
}

void emulated_bar_warp_sync(unsigned mask) { meet(__builtin_return_address(0), 0, mask); }

/* A lane that is not in the mask, or has ended, gives anything. */
static unsigned shuffle(void *site, unsigned mask, unsigned value, unsigned source) {
    meet(site, value, mask);
    return took_part(mask, source % WARP) ? lane(source % WARP)->seen_value : 0xffffffff;
}

unsigned emulated_shfl_sync_bfly_i32(unsigned mask, unsigned value, unsigned distance, unsigned clamp) {
    return shuffle(__builtin_return_address(0), mask, value, emulated_read_ptx_sreg_laneid() ^ distance);
}

unsigned emulated_shfl_sync_idx_i32(unsigned mask, unsigned value, unsigned source, unsigned clamp) {
    return shuffle(__builtin_return_address(0), mask, value, source);
}

unsigned emulated_match_any_sync_i64(unsigned mask, uint64_t value) {
    meet(__builtin_return_address(0), value, mask);
    return lanes_with(mask, value);
}

unsigned emulated_vote_ballot_sync(unsigned mask, unsigned holds) {
    meet(__builtin_return_address(0), holds & 1, mask);
    return lanes_with(mask, 1);
}

/* A handle is the address of one of these. It names a GPU only while its graph runs there. */
struct Condition { uint32_t gpu, is_set, value; };

void emulated_set_conditional(struct Condition *condition, uint32_t value) {
    if (condition->gpu != gpu || blocks * block_size > 1) crash(ILLEGAL_INSTRUCTION);
    condition->is_set = 1, condition->value = value;
}

int emulated_vprintf(const char *format, char *values) {
    int count = 0;
    for (uint64_t at = 0; *format; format++) {
        if (*format != '%' || *++format == '%') {
            putchar(*format);
            continue;
        }
        char conversion[32] = "%";
        size_t length = strcspn(format, "diuoxXcfFeEgGaA");
        memcpy(conversion + 1, format, length + 1);
        format += length;
        int is_float = strchr("fFeEgGaA", *format) != 0, size = is_float || strstr(conversion, "ll") ? 8 : 4;
        at += -at % size;
        if (++count > 32) crash(ILLEGAL_INSTRUCTION);
        if (is_float) printf(conversion, *(double *)(values + at));
        else printf(conversion, size == 8 ? *(int64_t *)(values + at) : *(int32_t *)(values + at));
        at += size;
    }
    fflush(stdout);
    return count;
}

/* mma.sync.aligned.m16n8k16.row.col, by "Matrix Fragments for mma.m16n8k16 with floating point type" in the PTX manual.
 * That leaves the order and the rounding of the sum open. Here it is rounded once, unlike a chain of multiply-adds.
 */
struct Fragments { uint16_t a[8], b[4]; float c[4]; };

static double widened(uint16_t bits, int is_bfloat) {
    uint32_t sign = bits >> 15, rest = bits & 0x7fff;
    int is_special = rest >= 0x7c00;
    union { uint32_t bits; float value; } wide = {is_bfloat ? rest << 16 : rest << 13 | (is_special ? 0xffu << 23 : 0)};
    return (sign ? -1 : 1) * (is_bfloat ? 1 : 0x1p112) * wide.value;
}

void emulated_mma(void *site, struct Fragments *own, int is_bfloat) {
    double a[16][16], b[16][8];
    meet(site, (uint64_t)own, ~0u);
    for (int id = 0; id < WARP; id++)
        if (!took_part(~0u, id)) crash(ILLEGAL_INSTRUCTION);
    /* The first thread to go on does the work of the warp, and leaves the others a null. */
    if (!self->seen_value) return;
    for (int id = 0; id < WARP; id++) {
        struct Fragments *held = (struct Fragments *)lane(id)->seen_value;
        int group = id >> 2, in_group = id % 4;
        for (int i = 0; i < 8; i++) {
            int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
            a[row][in_group * 2 + (i & 1) + (i >= 4 ? 8 : 0)] = widened(held->a[i], is_bfloat);
        }
        for (int i = 0; i < 4; i++)
            b[in_group * 2 + (i & 1) + (i >= 2 ? 8 : 0)][group] = widened(held->b[i], is_bfloat);
    }
    for (int id = 0; id < WARP; id++) {
        struct Fragments *held = (struct Fragments *)lane(id)->seen_value;
        for (int i = 0; i < 4; i++) {
            int row = (id >> 2) + (i >= 2 ? 8 : 0), column = id % 4 * 2 + (i & 1);
            double sum = held->c[i];
            for (int k = 0; k < 16; k++) sum += a[row][k] * b[k][column];
            held->c[i] = sum;
        }
        lane(id)->seen_value = 0;
    }
}
