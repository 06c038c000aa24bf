#![no_main]

mod chunks;

use tidegate_protos::scan::{ScanError, scan_json};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((text, rope)) = chunks::split(data) else { return };
    let scanned = scan_json(&rope, text.len(), 100);
    assert_eq!(scanned, scan_json(&text.to_vec().into(), text.len(), 100));
    match scanned {
        Ok(head) => assert!(
            head.timeout_at
                .is_none_or(|at| String::from_utf8_lossy(&text[at]).parse() == Ok(head.timeout))
        ),
        // What the scanner cannot read is forwarded unread, so it must never be valid.
        Err(ScanError::Malformed { .. }) => {
            assert!(serde_json::from_slice::<serde_json::Value>(text).is_err())
        }
        Err(_) => {}
    }
});
