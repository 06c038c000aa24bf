#![no_main]

use tidegate_protos::rest::Route;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    if let Some(Route::Model { name, version, action }) = Route::parse(&text) {
        assert_eq!(action.path(&name, &version), text);
    }
    tidegate::fuzz_parsers(data);
});
