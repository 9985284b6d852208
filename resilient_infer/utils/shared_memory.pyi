# A type checker sees nothing through a star import from tritonclient, which ships no types.
# Some of these names are only in some of its releases.
from tritonclient.utils.shared_memory import (  # type: ignore[attr-defined, unused-ignore]
    SharedMemoryException as SharedMemoryException,
    SharedMemoryRegion as SharedMemoryRegion,
    create_shared_memory_region as create_shared_memory_region,
    destroy_shared_memory_region as destroy_shared_memory_region,
    get_contents_as_numpy as get_contents_as_numpy,
    mapped_shared_memory_regions as mapped_shared_memory_regions,
    mapped_shm_regions as mapped_shm_regions,
    set_shared_memory_region as set_shared_memory_region,
)
