//! loadgen's input data, scenarios, plans and result files.

#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| loadgen::fuzz_parsers(data));
