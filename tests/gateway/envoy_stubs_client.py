"""Passes one chat through a picker with Envoy's own stubs, and prints the answers. It needs xds-protos."""

import json
import sys

import grpc
from envoy.service.ext_proc.v3 import external_processor_pb2, external_processor_pb2_grpc
from google.protobuf.json_format import MessageToDict


def headers(**pseudo):
    return {
        "headers": {
            "headers": [{"key": f":{name}", "raw_value": value.encode()} for name, value in pseudo.items()]
        }
    }


def main(address, body, *subset):
    modes = {"request_body_mode": "FULL_DUPLEX_STREAMED", "response_body_mode": "FULL_DUPLEX_STREAMED"}
    events = [
        external_processor_pb2.ProcessingRequest(**part)
        for part in (
            {
                "request_headers": headers(method="POST", path="/v1/chat/completions"),
                "protocol_config": modes,
            },
            {"request_body": {"body": body.encode()}},
            {"request_trailers": {}},
            {"response_headers": headers(status="200")},
            {"response_body": {"body": b"reply", "end_of_stream": True}},
        )
    ]
    hint = events[0].metadata_context.filter_metadata["envoy.lb.subset_hint"]
    hint.update({"x-gateway-destination-endpoint-subset": list(subset)})
    with grpc.insecure_channel(address) as channel:
        answers = external_processor_pb2_grpc.ExternalProcessorStub(channel).Process(iter(events), timeout=30)
        print(json.dumps([MessageToDict(each, preserving_proto_field_name=True) for each in answers]))


if __name__ == "__main__":
    main(*sys.argv[1:])
