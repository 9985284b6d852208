# A type checker sees nothing through a star import from tritonclient, which ships no types.
from tritonclient.utils.cuda_shared_memory import (
    CudaSharedMemoryException as CudaSharedMemoryException,
    CudaSharedMemoryRegion as CudaSharedMemoryRegion,
    SharedMemoryTensor as SharedMemoryTensor,
    allocated_shared_memory_regions as allocated_shared_memory_regions,
    allocated_shm_regions as allocated_shm_regions,
    as_shared_memory_tensor as as_shared_memory_tensor,
    create_shared_memory_region as create_shared_memory_region,
    destroy_shared_memory_region as destroy_shared_memory_region,
    get_contents_as_numpy as get_contents_as_numpy,
    get_raw_handle as get_raw_handle,
    set_shared_memory_region as set_shared_memory_region,
    set_shared_memory_region_from_dlpack as set_shared_memory_region_from_dlpack,
)
