/* A libcuda for tests. It is compiled against NVIDIA's header, and ends the process at any call that the driver API's
 * documentation forbids. Copies happen only when their event is asked for the third time. The second half of its memory
 * belongs to no context and refuses the SYNC_MEMOPS attribute, like memory from cuMemCreate. With STAND_IN_CUDA_IS_OLD
 * set, a context's flags cannot be changed, as before CUDA 12.1. */
#define _GNU_SOURCE
#include <cuda.h>
#include <string.h>

#include "check.h"
#include "stand_in_device.h"

struct copy {
    char *to, *from;
    size_t size;
};
struct CUctx_st {
    unsigned flags;
    /* The application's last copy to the device, if that has returned and not landed. */
    struct copy late;
} contexts[2] = {{.flags = CU_CTX_SCHED_YIELD}, {.flags = CU_CTX_SCHED_YIELD}};
struct CUstream_st {
    CUcontext context;
    struct copy last;
};
struct CUevent_st {
    CUcontext context;
    struct copy copy;
    int queries;
};

static char *device;
static bool synchronizes;
static __thread CUcontext current;
static struct copy pinned[1024];

char *stand_in_memory(void) { return device = device ? device : map_device(); }

static bool has_context(CUdeviceptr address) { return (char *)address < device + DEVICE_BYTES / 2; }

static void land(CUcontext context) {
    if (context->late.size) memcpy(context->late.to, context->late.from, context->late.size);
    context->late.size = 0;
}

/* The application's cudaMemcpy from pageable memory, which returns early unless SYNC_MEMOPS is set. */
void stand_in_memcpy(char *to, char *from, size_t size) {
    CUcontext context = contexts + !has_context((CUdeviceptr)to);
    land(context);
    context->late = (struct copy){bytes_of(device, to), from, size};
    if (context->flags & CU_CTX_SYNC_MEMOPS || (context == contexts && synchronizes)) land(context);
}

int stand_in_waits;

static struct copy *pin_of(const char *address) {
    for (struct copy *each = pinned; each < pinned + COUNT(pinned); each++)
        if (each->to == address) return each;
    return NULL;
}

__attribute__((destructor)) static void nothing_stays_pinned(void) {
    for (size_t each = 0; each < COUNT(pinned); each++) CHECK(!pinned[each].to);
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *names, void **values, CUdeviceptr address) {
    bool is_ours = is_on(device, (void *)address);
    for (unsigned at = 0; at < count; at++) switch (names[at]) {
            case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)values[at] = is_ours && has_context(address) ? contexts : NULL; break;
            case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *(unsigned *)values[at] = is_ours ? CU_MEMORYTYPE_DEVICE : 0; break;
            case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: *(bool *)values[at] = is_ours && has_context(address) && synchronizes; break;
            case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)values[at] = is_ours ? 1 : -2; break;
            case CU_POINTER_ATTRIBUTE_BUFFER_ID: *(unsigned long long *)values[at] = is_ours; break;
            case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(char **)values[at] = device; break;
            case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)values[at] = DEVICE_BYTES / (has_context(address) ? 2 : 1); break;
            default: FAIL("attribute %d", names[at]);
        }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute name, CUdeviceptr address) {
    CHECK(name == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && is_on(device, (void *)address));
    if (!has_context(address)) return CUDA_ERROR_NOT_SUPPORTED;
    synchronizes = *(const unsigned *)value;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *found, int ordinal) { return *found = 40 + ordinal, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice of) {
    CHECK(of == 41);
    return *context = contexts + 1, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    CHECK(!current && (context == contexts || context == contexts + 1));
    return current = context, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    CHECK(*context = current);
    return current = NULL, CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, CUDA_SUCCESS; }

CUresult cuCtxGetFlags(unsigned *flags) {
    CHECK(current);
    return *flags = current->flags, CUDA_SUCCESS;
}

/* It overwrites all flags, so the application's must be among the new ones. */
CUresult cuCtxSetFlags(unsigned flags) {
    CHECK(current && flags == (CU_CTX_SCHED_YIELD | CU_CTX_SYNC_MEMOPS));
    if (getenv("STAND_IN_CUDA_IS_OLD")) return CUDA_ERROR_NOT_SUPPORTED;
    return current->flags = flags, CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    CHECK(current && (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD));
    if (stream == CU_STREAM_LEGACY) land(current), stand_in_waits++;
    return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    CHECK(flags == CU_STREAM_NON_BLOCKING && ((*stream = calloc(1, sizeof **stream))->context = current));
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    CHECK(flags == CU_EVENT_DISABLE_TIMING && ((*event = calloc(1, sizeof **event))->context = current));
    return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *start, size_t size, unsigned flags) {
    CHECK(current && flags == CU_MEMHOSTREGISTER_PORTABLE && !pin_of(start) && ((size_t)start | size) % 4096 == 0);
    *pin_of(NULL) = (struct copy){.to = start, .size = size};
    return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void *start) {
    CHECK(current && pin_of(start));
    return pin_of(start)->to = NULL, CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    CUdeviceptr there = is_on(device, (void *)to) ? to : from;
    struct copy *pin = pin_of((char *)(there == to ? from : to));
    CHECK(current == stream->context && current == contexts + !has_context(there) && !stream->last.size);
    CHECK(pin && size <= pin->size);
    stream->last = (struct copy){bytes_of(device, (void *)to), bytes_of(device, (void *)from), size};
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    CHECK(event->context == stream->context && !event->copy.size);
    event->copy = stream->last, event->queries = stream->last.size = 0;
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    if (++event->queries < 3) return CUDA_ERROR_NOT_READY;
    memcpy(event->copy.to, event->copy.from, event->copy.size);
    return event->copy.size = 0, CUDA_SUCCESS;
}

/* No adapter takes the file for a dma-buf. */
CUresult cuMemGetHandleForAddressRange(void *file, CUdeviceptr start, size_t size, CUmemRangeHandleType type, unsigned long long flags) {
    CHECK(current && type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !flags && (start | size) % 4096 == 0);
    return *(int *)file = memfd_create("exported", 0), CUDA_SUCCESS;
}
