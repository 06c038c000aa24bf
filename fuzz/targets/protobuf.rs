#![no_main]

mod chunks;

use prost::Message;
use tidegate_protos::{inference::ModelInferRequest, scan::scan_protobuf};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((wire, rope)) = chunks::split(data) else { return };
    let scanned = scan_protobuf(&rope);
    assert_eq!(scanned, scan_protobuf(&wire.to_vec().into()));
    // prost rewrites the request in its plainest spelling, which must scan the same.
    if let (Ok(head), Ok(request)) = (scanned, ModelInferRequest::decode(wire)) {
        assert_eq!((&head.model, &head.version), (&request.model_name, &request.model_version));
        assert_eq!(Ok(head), scan_protobuf(&request.encode_to_vec().into()));
    }
});
