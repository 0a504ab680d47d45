/* A stand-in for libnvidia-ml.so.1. Each call reads the file `script` beside the library, so a test can change what
 * the GPUs report while a job runs. A line is `HOST GPU KEY VALUE`, where HOST and GPU may be `*`, and the last line
 * that matches wins. gpus.py lists the keys. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TIMEOUT = 10 };
enum { MIG_HANDLES = 1000, MIB = 1 << 20 };

struct line { int gpu; char key[32]; long value; };

static FILE *open_script(void) {
    Dl_info library;
    char path[4096];
    dladdr((void *)open_script, &library);
    snprintf(path, sizeof path, "%.*s/script", (int)(strrchr(library.dli_fname, '/') - library.dli_fname), library.dli_fname);
    return fopen(path, "r");
}

/* Read the next line for this host. Its GPU is -1 for `*`. */
static int next_line(FILE *script, struct line *line) {
    char host[256], ours[256], gpu[16];
    gethostname(ours, sizeof ours);
    while (script && fscanf(script, "%255s %15s %31s %ld", host, gpu, line->key, &line->value) == 4) {
        if (sscanf(gpu, "%d", &line->gpu) != 1) line->gpu = -1;
        if (!strcmp(host, "*") || !strcmp(host, ours)) return 1;
    }
    if (script) fclose(script);
    return 0;
}

static long setting(int gpu, const char *key, long value) {
    struct line line;
    for (FILE *script = open_script(); next_line(script, &line);)
        if ((line.gpu == -1 || line.gpu == gpu) && !strcmp(line.key, key)) value = line.value;
    return value;
}

/* A delay is in milliseconds, and ends early if the script takes it back. */
static void wait_out(int gpu, const char *key) {
    for (long waited = 0; waited < setting(gpu, key, 0); waited += 20) usleep(20000);
}

/* A handle is the GPU's index plus one, so that none is null. */
#define DEVICE(handle) int gpu = handle - 1; wait_out(gpu, "delay"); if (setting(gpu, "error", 0)) return setting(gpu, "error", 0)
#define NUMBER(name, type, key, usual) int nvmlDevice##name(long handle, type *out) { DEVICE(handle); *out = setting(gpu, key, usual); return OK; }

int nvmlInit_v2(void) { wait_out(-1, "init_delay"); return setting(-1, "init", OK); }
int nvmlShutdown(void) { return OK; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { snprintf(text, size, "580.65.06"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = setting(-1, "count", 4); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *handle) { DEVICE((long)index + 1); *handle = index + 1; return OK; }
int nvmlDeviceGetName(long handle, char *text, unsigned size) { DEVICE(handle); snprintf(text, size, "Stand-in GPU"); return OK; }
int nvmlDeviceGetSerial(long handle, char *text, unsigned size) { DEVICE(handle); snprintf(text, size, "165000000%d", gpu); return OK; }

int nvmlDeviceGetUUID(long handle, char *text, unsigned size) {
    if (handle >= MIG_HANDLES) return snprintf(text, size, "MIG-%ld-%ld", handle / MIG_HANDLES - 1, handle % MIG_HANDLES) < 0;
    DEVICE(handle);
    int letter = 'a' + gpu;
    snprintf(text, size, "GPU-%c%c%c%c-%d", letter, letter, letter, letter, gpu);
    return OK;
}

struct pci { char legacy_id[16]; unsigned domain, bus, device, device_id, subsystem_id; char bus_id[32]; };
int nvmlDeviceGetPciInfo_v3(long handle, struct pci *pci) { DEVICE(handle); *pci = (struct pci){.bus = 0x18 + gpu}; return OK; }

struct memory { u64 total, free, used; };
int nvmlDeviceGetMemoryInfo(long handle, struct memory *memory) {
    DEVICE(handle);
    u64 total = 80000ULL * MIB, used = (u64)setting(gpu, "used", 0) * MIB;
    *memory = (struct memory){total, total - used, used};
    return OK;
}

struct process { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; };
int nvmlDeviceGetComputeRunningProcesses_v3(long handle, unsigned *count, struct process *processes) {
    DEVICE(handle);
    processes[0] = (struct process){setting(gpu, "pid", 0), (u64)setting(gpu, "used", 0) * MIB};
    *count = processes[0].pid != 0;
    return OK;
}

NUMBER(GetUtilizationRates, unsigned, "load", 0)
NUMBER(GetCurrentClocksEventReasons, u64, "clock_reasons", 0)
int nvmlDeviceGetClockInfo(long handle, int type, unsigned *out) { DEVICE(handle); *out = setting(gpu, "clock", 1980); return OK; }

int nvmlDeviceGetTotalEccErrors(long handle, int is_uncorrected, int is_aggregate, u64 *count) {
    DEVICE(handle);
    *count = is_uncorrected && !is_aggregate ? setting(gpu, "ecc", 0) : 7;  /* Healthy GPUs have the other kinds. */
    return OK;
}

int nvmlDeviceGetRemappedRows(long handle, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    DEVICE(handle);
    *corrected = *uncorrected = 1, *pending = setting(gpu, "remap_pending", 0), *failed = setting(gpu, "remap_failed", 0);
    return OK;
}

struct field { unsigned id, scope; long long time, latency; unsigned type, result; u64 value; };
int nvmlDeviceGetFieldValues(long handle, int count, struct field *field) {
    DEVICE(handle);
    field->result = field->id == 230 ? OK : NOT_SUPPORTED, field->value = setting(gpu, "recovery_action", 0);
    return OK;
}

int nvmlDeviceGetNvLinkState(long handle, unsigned link, unsigned *is_up) {
    DEVICE(handle);
    *is_up = link < setting(gpu, "nvlinks", 18);
    return link < 18 ? OK : INVALID_ARGUMENT;
}

struct fabric { unsigned char cluster[16]; unsigned status, clique; unsigned char state; };
int nvmlDeviceGetGpuFabricInfo(long handle, struct fabric *fabric) { DEVICE(handle); fabric->state = setting(gpu, "fabric_state", 3); return OK; }

int nvmlDeviceGetMigMode(long handle, unsigned *now, unsigned *pending) { DEVICE(handle); *now = *pending = setting(gpu, "mig", 0) > 0; return OK; }
int nvmlDeviceGetMaxMigDeviceCount(long handle, unsigned *count) { *count = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(long handle, unsigned slot, long *instance) {
    *instance = handle * MIG_HANDLES + slot;
    return slot < setting(handle - 1, "mig", 0) ? OK : NOT_FOUND;
}

/* Each `xid` line is one event. As with the real driver, only those after the registration are delivered. */
static int xids_seen;
static u64 registered;
struct event { long device; u64 type, data; unsigned gpu_instance, compute_instance; };

static int take_xid(struct event *event) {
    struct line line;
    int position = 0, is_found = 0;
    for (FILE *script = open_script(); next_line(script, &line);)
        if (!strcmp(line.key, "xid") && ++position > xids_seen && !is_found) {
            xids_seen = position, is_found = registered >> line.gpu & 1;
            *event = (struct event){line.gpu + 1, 8, line.value};
        }
    return is_found;
}

int nvmlEventSetCreate(long *set) { struct event old; *set = 1; take_xid(&old); return OK; }
int nvmlDeviceRegisterEvents(long handle, u64 types, long set) { DEVICE(handle); registered |= (u64)(types == 8) << gpu; return OK; }
int nvmlEventSetWait_v2(long set, struct event *event, unsigned timeout) { return take_xid(event) ? OK : TIMEOUT; }

/* The same file is built as libcuda.so.1, which leaves a trace in the current folder of whoever initialises it. */
#ifdef AS_CUDA
int cuInit(unsigned flags) { fclose(fopen("cuda-was-initialised", "w")); return setting(-1, "cuda_init", OK); }
int cuDeviceGetCount(int *count) { *count = setting(-1, "count", 4); return OK; }
#endif
