use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use prost::{Message, encoding::encode_varint};
use serde_json::json;

use super::*;
use crate::{
    inference::{ModelInferRequest, infer_parameter::ParameterChoice as Choice},
    rope::tests::split,
    tensor::element_count,
};

/// The head of a request that prost has decoded in full.
fn expected(request: ModelInferRequest) -> RequestHead {
    let parameter =
        |key: &str| request.parameters.get(key).and_then(|p| p.parameter_choice.clone());
    let mut tensor_parameters = request
        .inputs
        .iter()
        .map(|t| &t.parameters)
        .chain(request.outputs.iter().map(|t| &t.parameters));
    RequestHead {
        rows: request.inputs.iter().find_map(|t| t.shape.first()).map(|&rows| rows.max(0) as u64),
        elements: request
            .inputs
            .iter()
            .map(|t| element_count(&t.shape))
            .fold(0, u64::saturating_add),
        sequence_id: match parameter("sequence_id") {
            Some(Choice::Int64Param(id)) if id != 0 => Some(SequenceId::Number(id as u64)),
            Some(Choice::StringParam(id)) if !id.is_empty() => Some(SequenceId::Text(id)),
            _ => None,
        },
        sequence_start: parameter("sequence_start") == Some(Choice::BoolParam(true)),
        sequence_end: parameter("sequence_end") == Some(Choice::BoolParam(true)),
        priority: match parameter("priority") {
            Some(Choice::Int64Param(priority)) if priority > 0 => priority as u64,
            Some(Choice::Uint64Param(priority)) => priority,
            _ => 0,
        },
        timeout: match parameter("timeout") {
            Some(Choice::Int64Param(micros)) if micros > 0 => micros as u64,
            _ => 0,
        },
        timeout_at: None,
        sequence_id_at: None,
        uses_shared_memory: tensor_parameters.any(|p| p.contains_key("shared_memory_region")),
        model: request.model_name,
        version: request.model_version,
        id: request.id,
    }
}

fn varints(numbers: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    numbers.iter().for_each(|&number| encode_varint(number, &mut bytes));
    bytes
}

type Wire = BoxedStrategy<Vec<u8>>;

fn number() -> impl Strategy<Value = u64> {
    prop_oneof![0..3u64, 0..1000u64, any::<u64>()]
}

fn scalar(field: u64) -> Wire {
    number().prop_map(move |value| varints(&[field << 3, value])).boxed()
}

fn delimited<S>(field: u64, content: S) -> Wire
where
    S: Strategy<Value: Into<Vec<u8>>> + 'static,
{
    let wrap =
        move |bytes: Vec<u8>| [varints(&[field << 3 | 2, bytes.len() as u64]), bytes].concat();
    content.prop_map(move |content| wrap(content.into())).boxed()
}

fn unknown_field() -> Wire {
    // The group hides a field that looks like the model's name.
    let group =
        [varints(&[90 << 3 | 3, 1 << 3 | 2, 1]), b"x".to_vec(), varints(&[90 << 3 | 4])].concat();
    prop_oneof![
        scalar(20),
        delimited(300, vec(any::<u8>(), 0..20)),
        Just([varints(&[21 << 3 | 1]), vec![9; 8]].concat()),
        Just([varints(&[22 << 3 | 5]), vec![9; 4]].concat()),
        Just(group),
    ]
    .boxed()
}

/// Any of `fields` and unknown ones, in any order and any number of times.
fn message(mut fields: Vec<Wire>, most: usize) -> Wire {
    fields.push(unknown_field());
    vec(prop::strategy::Union::new(fields), 0..=most).prop_map(|parts| parts.concat()).boxed()
}

fn map_entry(field: u64, keys: &'static [&'static str]) -> Wire {
    let double = Just([varints(&[4 << 3 | 1]), vec![0; 8]].concat()).boxed();
    let value = message(vec![scalar(1), scalar(2), delimited(3, ".{0,4}"), double, scalar(5)], 2);
    delimited(field, message(vec![delimited(1, select(keys)), delimited(2, value)], 5))
}

fn request() -> Wire {
    const TENSOR_KEYS: &[&str] =
        &["shared_memory_region", "classification", "binary_data", "other"];
    const KEYS: &[&str] =
        &["sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "other"];
    let packed = delimited(3, vec(number(), 0..4).prop_map(|dims| varints(&dims)));
    let contents = delimited(5, delimited(6, Just([0; 8])));
    let input = message(
        vec![delimited(1, "[a-z]*"), scalar(3), packed, map_entry(4, TENSOR_KEYS), contents],
        5,
    );
    let output = message(vec![delimited(1, "[a-z]*"), map_entry(2, TENSOR_KEYS)], 2);
    let fields = vec![
        delimited(1, ".{0,8}"),
        delimited(2, "[0-9]{0,2}"),
        delimited(3, ".{0,8}"),
        map_entry(4, KEYS),
        map_entry(4, KEYS),
        map_entry(4, KEYS),
        delimited(5, input),
        delimited(6, output),
        delimited(7, vec(any::<u8>(), 0..300)),
    ];
    message(fields, 20)
}

fn scan_text(json: &str) -> Result<RequestHead, ScanError> {
    let whole = scan_json(&split(json.as_bytes(), &[usize::MAX]), json.len(), 100);
    assert_eq!(scan_json(&split(json.as_bytes(), &[1]), json.len(), 100), whole);
    whole
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn protobuf_scan_agrees_with_prost(wire in request(), sizes in vec(1..40usize, 1..5)) {
        let decoded = ModelInferRequest::decode(wire.as_slice()).unwrap();
        prop_assert_eq!(scan_protobuf(&split(&wire, &sizes)), Ok(expected(decoded)));
    }

    #[test]
    fn damaged_protobuf_never_reads_differently(mut wire in request(), at: usize, byte: u8, cut: bool) {
        prop_assume!(!wire.is_empty());
        let at = at % wire.len();
        if cut { wire.truncate(at) } else { wire[at] = byte }
        let scanned = scan_protobuf(&split(&wire, &[7]));
        // prost ignores the wire type of a map entry, where the scanner refuses a wrong one.
        let mistyped = matches!(&scanned, Err(error) if error.to_string().contains("wrong wire type"));
        if let (Ok(decoded), false) = (ModelInferRequest::decode(wire.as_slice()), mistyped) {
            prop_assert_eq!(scanned, Ok(expected(decoded)));
        }
    }

    #[test]
    fn json_scan_finds_what_was_written(
        id in ".{0,8}", noise in ".{0,20}", priority: u64, shapes in vec(vec(0..9i64, 1..4), 1..4), pretty: bool,
    ) {
        let inputs: Vec<_> = shapes.iter().map(|shape| json!({"data": [[noise], {"shape": [5]}], "shape": shape})).collect();
        let request = json!({"inputs": inputs, "x": {"id": 1}, "id": id, "parameters": {"priority": priority}});
        let head = scan_text(&if pretty { format!("{request:#}") } else { request.to_string() }).unwrap();
        let elements = shapes.iter().map(|shape| element_count(shape)).sum();
        prop_assert_eq!(head, RequestHead { id, priority, rows: Some(shapes[0][0] as u64), elements, ..Default::default() });
    }
}

#[test]
fn truncated_protobuf_is_refused() {
    let request =
        ModelInferRequest { raw_input_contents: vec![vec![0; 100].into()], ..Default::default() };
    let wire = request.encode_to_vec();
    let error = scan_protobuf(&split(&wire[..50], &[8])).unwrap_err();
    assert_eq!(error.to_string(), "a field is longer than its message at byte 2");
}

#[test]
fn json_is_read_as_triton_reads_it() {
    let json = r#"{"inputs": [{"data": [NaN, -Infinity], "shape": [2]}],
        "outputs": [{"parameters": {"shared_memory_region": "r"}}],
        "parameters": {"sequence\u005fid": "7", "sequence_id": 8, "sequence_end": true, "timeout": 2500}}"#;
    let head = scan_text(json).unwrap();
    assert_eq!(head.sequence_id, Some(SequenceId::Text("7".into())));
    assert!(head.sequence_end && !head.sequence_start && head.uses_shared_memory);
    assert_eq!((head.rows, head.timeout), (Some(2), 2500));
    assert_eq!(&json[head.timeout_at.unwrap()], "2500");
}

#[test]
fn json_depth_is_limited() {
    let nested =
        |depth: usize| format!(r#"{{"x": {}{}}}"#, "[".repeat(depth - 1), "]".repeat(depth - 1));
    assert_eq!(scan_text(&nested(100)), Ok(RequestHead::default()));
    assert_eq!(scan_text(&nested(101)), Err(ScanError::TooDeep(100)));
}

#[test]
fn broken_json_is_refused() {
    for json in ["", "{", r#"{"id""#, r#"{"id": "x"#, r#"{"inputs": [,]}"#, r#"{"a": 1 "b": 2}"#] {
        assert!(matches!(scan_text(json), Err(ScanError::Malformed { .. })), "{json}");
    }
}
