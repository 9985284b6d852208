# A type checker sees nothing through a star import from tritonclient, which ships no types.
# Some of these names are only in some of its releases.
from tritonclient.utils import (  # type: ignore[attr-defined, unused-ignore]
    TRITON_RESERVED_REQUEST_PARAMS as TRITON_RESERVED_REQUEST_PARAMS,
    TRITON_RESERVED_REQUEST_PARAMS_PREFIX as TRITON_RESERVED_REQUEST_PARAMS_PREFIX,
    InferenceServerException as InferenceServerException,
    SharedMemoryTensor as SharedMemoryTensor,
    deserialize_bf16_tensor as deserialize_bf16_tensor,
    deserialize_bytes_tensor as deserialize_bytes_tensor,
    np_to_triton_dtype as np_to_triton_dtype,
    raise_error as raise_error,
    serialize_bf16_tensor as serialize_bf16_tensor,
    serialize_byte_tensor as serialize_byte_tensor,
    serialized_byte_size as serialized_byte_size,
    triton_to_np_dtype as triton_to_np_dtype,
)
