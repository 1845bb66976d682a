/* Launch plans, as in convsmith/runtime/gpu/plan.py. Drivers are loaded by name, so nothing links to them. */
#include <dlfcn.h>

enum { OPERANDS = 5 };

typedef struct {
    const char *symbol;
    size_t grid, block[3];
    int count;
    struct { int operand, image_bytes; size_t pixels; } arguments[OPERANDS]; /* image_bytes: of a channel, or 0 for a buffer */
} Launch;

typedef struct { size_t shared_bytes; int count; const Launch *launches; } Plan;
typedef struct { const char *code; size_t packed_bytes; Plan run, pack, bias, run_spare, pack_spare, bias_spare; } Build;
typedef struct { void *program; const Plan *run, *pack, *bias; } Loaded; /* with the plans that its device can follow */

/* Finds each function of a table whose fields are named like them. */
#define FIND(name) &&(*(void **)&driver->name = dlsym(driver->library, #name))
