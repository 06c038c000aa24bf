use super::*;
use crate::fuzz::{sample_model, sample_workload};

pub fn npy(descr: &str, is_fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': {shape}, }}\n");
    [numpy::MAGIC, &[1, 0, header.len() as u8, 0], header.as_bytes(), data].concat()
}

fn source(flags: &str, files: &[(&str, &[u8])]) -> Result<Source, String> {
    Source::new(&sample_workload(flags, files), sample_model(), 0)
        .map_err(|error| format!("{error:#}"))
}

fn next_x(source: &Source) -> (Vec<i64>, Vec<f32>) {
    let tensor = source.next(None).tensors.remove(0);
    (
        tensor.shape,
        tensor
            .data
            .to_bytes()
            .as_chunks()
            .0
            .iter()
            .map(|bytes| f32::from_le_bytes(*bytes))
            .collect(),
    )
}

#[test]
fn made_up_data_is_valid_and_varies() {
    let source = source("-b 3 --shape x:2,5 --string-data hi", &[]).unwrap();
    let (first, second) = (next_x(&source), next_x(&source));
    assert_eq!((&first.0[..], first.1.len()), (&[3, 2, 5][..], 30));
    assert!(first.1.iter().all(|value| (0.0..1.0).contains(value)) && first != second);
    assert_eq!(source.next(None).tensors.remove(1).data.to_bytes(), b"\x02\0\0\0hi".repeat(3));
}

#[test]
fn every_kind_of_file_gives_the_same_batches() {
    let json = "\u{feff}{\"data\": [\r\n\r\n{\"x\": [1, 2]}, {\"x\": {\"b64\": \"AABAQAAAgEA=\"}},\r\n{\"x\": {\"content\": [[5], [6.0]], \"shape\": [2, 1]}}]}";
    let doubles: Vec<u8> = (1..7).flat_map(|value| f64::from(value).to_be_bytes()).collect();
    for (name, bytes) in [
        ("samples.json", json.as_bytes().to_vec()),
        ("x.npy", npy(">f8", false, "(3, 2, 1)", &doubles)),
        ("folder/x.npy", npy("|u1", true, "(3, 2, 1)", &[1, 3, 5, 2, 4, 6])),
    ] {
        let source = source("-b 2", &[(name, &bytes)]).unwrap();
        assert_eq!(next_x(&source), (vec![2, 2, 1], vec![1.0, 2.0, 3.0, 4.0]), "{name}");
        assert_eq!(next_x(&source).1, [5.0, 6.0, 1.0, 2.0], "{name}");
    }
}

#[test]
fn a_folders_text_has_an_element_on_each_line() {
    let files: [(_, &[u8]); 3] =
        [("in/README", b"?"), ("in/text", b"\xef\xbb\xbf\r\nab\r\n\r\n"), ("in/x", &[0; 8])];
    let source = source("", &files).unwrap();
    assert_eq!(source.next(None).tensors.remove(1).data.to_bytes(), b"\x02\0\0\0ab"[..]);
}

#[test]
fn a_wrong_reply_is_located() {
    let samples = br#"{"data": [{"x": [1, 2]}, {"x": [3, 4]}], "validation_data": [{"y": [7]}, {"y": [8, 9]}]}"#;
    let source = source("-b 2", &[("d.json", samples)]).unwrap();
    let check = |values: &[i32]| {
        let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        source.check(&source.next(None), &[("y".into(), bytes.into())].into())
    };
    assert_eq!(check(&[7, 8, 9]), Ok(()));
    assert_eq!(check(&[7, 8, 0]).unwrap_err(), "sample 1, output 'y', index 1: got 0, expected 9");
    assert!(check(&[7, 8]).is_err() && check(&[7, 8, 9, 10]).is_err());
}

#[test]
fn mistakes_name_the_file_the_input_and_the_index() {
    let json = |samples: &str| {
        ("d.json", format!("{{\"data\": [{{\"x\": [1, 2]}}, {samples}]}}").into_bytes())
    };
    for ((name, bytes), expected) in [
        (
            json(r#"{"x": [1, "a"]}"#),
            r#"d.json: data[1]: input 'x': index 1: "a" does not fit FP32"#,
        ),
        (
            json(r#"{"x": [1, 2, 3]}"#),
            "d.json: data[1]: input 'x': it has 3 elements, but the shape [2,2] needs 4",
        ),
        (
            json(r#"{"x": [1, 2], "text": ["a", "b"]}"#),
            "input 'text': it has 2 elements, but the shape [1] needs 1",
        ),
        (
            json(r#"{"x": {"b64": "AAAAAAA="}}"#),
            "input 'x': index 1 is cut short: each FP32 element is 4 bytes",
        ),
        (json(r#"{"z": [1]}"#), "d.json: data[1]: model 'm' has no input 'z', only 'x', 'text'"),
        (json(r#"{"text": ["a"]}"#), "d.json: data[1]: input 'x' is missing"),
        (
            json(r#"{"x": [1, 2, 3, 4]}"#),
            "d.json: input 'x' is [2,1] in sample 0 and [2,2] in sample 1",
        ),
        (
            ("x.npy", npy("<f4", false, "(3, 3, 1)", &[0; 36])),
            "x.npy: input 'x': the array's shape is [3,3,1]",
        ),
        (
            ("x.npy", npy("<f4", false, "(3, 2, 1)", &[0; 20])),
            "x.npy: input 'x': the file ends at index 5 of 6",
        ),
        (("in/notes", Vec::new()), "in: input 'x' is missing"),
    ] {
        let message = source("-b 2", &[(name, &bytes)]).err().unwrap();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn mistakes_in_flags_are_named() {
    for (flags, expected) in [
        ("", "give it, as in --shape x:2,16"),
        (
            "--shape x:3,5",
            "input 'x': the shape [3,5] does not fit the model's, [2,-1] without the batch",
        ),
        ("--shape y:1", "model 'm' has no input 'y', only 'x', 'text'"),
        ("-b 9 --shape x:2,5", "a batch of 9 is above the largest of model 'm', 8"),
        ("--shape x:2,4000000000", "larger than 2 GiB"),
    ] {
        let message = source(flags, &[]).err().unwrap();
        assert!(message.contains(expected), "{message}");
    }
}
