"""Our .proto files describe exactly what NVIDIA's client library does."""

import subprocess
import sys

import pytest
from google.protobuf import descriptor_pb2
from tritonclient.grpc import model_config_pb2, service_pb2

from harness.components import ROOT

Field = descriptor_pb2.FieldDescriptorProto


def enum_facts(scope, enums):
    return {(scope, enum.name, value.name, value.number) for enum in enums for value in enum.value}


def message_facts(scope, messages):
    facts = set()
    for message in messages:
        name = f"{scope}.{message.name}"
        facts.add((name, "map entry" if message.options.map_entry else "message"))
        for field in message.field:
            oneof = (
                message.oneof_decl[field.oneof_index].name if field.HasField("oneof_index") else ""
            )
            kind = field.type_name or Field.Type.Name(field.type)
            facts.add((name, field.name, field.number, kind, Field.Label.Name(field.label), oneof))
        facts |= message_facts(name, message.nested_type) | enum_facts(name, message.enum_type)
    return facts


def file_facts(file):
    methods = {
        (
            f"{file.package}.{service.name}/{method.name}",
            (method.input_type, method.client_streaming),
            (method.output_type, method.server_streaming),
        )
        for service in file.service
        for method in service.method
    }
    types = message_facts(file.package, file.message_type) | enum_facts(
        file.package, file.enum_type
    )
    return {("syntax", file.syntax)} | methods | types


@pytest.mark.parametrize(
    ("name", "module"),
    [("grpc_service.proto", service_pb2), ("model_config.proto", model_config_pb2)],
    ids=["service", "model_config"],
)
def test_every_name_number_and_type_matches_tritonclient(tmp_path, name, module):
    compiled = tmp_path / "descriptors"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"--descriptor_set_out={compiled}"]
    subprocess.run([*protoc, name], cwd=ROOT / "protos/proto", check=True)
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file

    ours = file_facts(file)
    theirs = file_facts(
        descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    )
    assert len(theirs) > 200
    assert ours == theirs
