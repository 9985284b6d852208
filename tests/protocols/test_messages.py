import subprocess
import sys

import pytest
from google.protobuf import descriptor_pb2
from tritonclient.grpc import service_pb2

from resilient_infer._protocols import messages

V2 = [name for name in vars(messages) if hasattr(service_pb2, name) and name[0].isupper()]


def layout(descriptor):
    """All that the wire and the attributes depend on."""
    declared = descriptor_pb2.DescriptorProto()
    descriptor.CopyToProto(declared)
    return {
        field.name: (
            field.number,
            field.type,
            field.label,
            field.HasField("oneof_index"),
            field.type_name and layout(descriptor.fields_by_name[field.name].message_type),
        )
        for field in declared.field
    }


def test_every_v2_message_is_laid_out_as_tritons():
    assert {"ModelInferRequest", "ModelStreamInferResponse", "ModelMetadataRequest", "ModelReadyRequest"} <= set(V2)
    for name in V2:
        assert layout(getattr(messages, name).DESCRIPTOR) == layout(getattr(service_pb2, name).DESCRIPTOR), name


def test_an_empty_sequence_id_differs_from_none():
    assert messages.PredictionsRequest().SerializeToString() == b""
    assert messages.PredictionsRequest(sequence_id="").SerializeToString() == b"\x22\x00"


@pytest.mark.parametrize("implementation", ["upb", "python"])
def test_the_native_protocols_leave_room_for_kserve(implementation, monkeypatch):
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", implementation)
    code = """
import sys
from resilient_infer._protocols.native import PROTOCOLS
print(len([make() for make in PROTOCOLS.values()]), {"tritonclient.grpc", "gevent", "aiohttp"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "6 set()\n"
