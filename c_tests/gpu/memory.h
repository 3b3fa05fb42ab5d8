/* Each kind of memory that NVIDIA's driver hands out, on the first GPU. */
#pragma once
#include <cuda.h>
#include <string.h>

#include "../check.h"

#define CUDA(call) EQUAL(call, CUDA_SUCCESS)
enum kind { HOST, ALLOCATED, MAPPED, POOLED, MANAGED, PINNED, KINDS };
enum { GPU_BYTES = 32 << 20 };

static inline void start_cuda(void) {
    CUdevice device;
    CUcontext context;
    CUDA(cuInit(0));
    CUDA(cuDeviceGet(&device, 0));
    CUDA(cuDevicePrimaryCtxRetain(&context, device));
    CUDA(cuCtxSetCurrent(context));
}

/* Two allocations lie behind one range, as in PyTorch's expandable segments. */
static inline CUdeviceptr map_halves(void) {
    CUmemAllocationProp kind = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
    CUdeviceptr start;
    CUDA(cuMemAddressReserve(&start, GPU_BYTES, 0, 0, 0));
    for (size_t at = 0; at < GPU_BYTES; at += GPU_BYTES / 2) {
        CUmemGenericAllocationHandle half;
        CUDA(cuMemCreate(&half, GPU_BYTES / 2, &kind, 0));
        CUDA(cuMemMap(start + at, GPU_BYTES / 2, 0, half, 0));
    }
    CUDA(cuMemSetAccess(start, GPU_BYTES, &(CUmemAccessDesc){kind.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE}, 1));
    return start;
}

static inline char *allocate(enum kind kind) {
    CUdeviceptr start = 0;
    if (kind == HOST) start = (CUdeviceptr)malloc(GPU_BYTES);
    if (kind == ALLOCATED) CUDA(cuMemAlloc(&start, GPU_BYTES));
    if (kind == MAPPED) start = map_halves();
    if (kind == POOLED) CUDA(cuMemAllocAsync(&start, GPU_BYTES, NULL));
    if (kind == MANAGED) CUDA(cuMemAllocManaged(&start, GPU_BYTES, CU_MEM_ATTACH_GLOBAL));
    if (kind == PINNED) CUDA(cuMemAllocHost((void **)&start, GPU_BYTES));
    CUDA(cuCtxSynchronize());
    return (char *)start;
}

/* Like cudaMemcpy, this may return before the bytes have reached the device. */
static inline void *copy(void *to, const void *from, size_t size) {
    CUDA(cuMemcpy((CUdeviceptr)to, (CUdeviceptr)from, size));
    return to;
}
