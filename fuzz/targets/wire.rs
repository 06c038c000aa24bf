#![no_main]

mod chunks;

use tidegate_protos::{
    Status,
    compression::inflate,
    grpc::{Prefix, format_timeout, parse_timeout, take_message},
};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((wire, mut rope)) = chunks::split(data) else { return };
    assert!(inflate(&rope, 1 << 18).map_or(0, |inflated| inflated.len()) <= 1 << 18);

    let taken: usize = std::iter::from_fn(|| take_message(&mut rope))
        .map(|(_, message)| Prefix::LEN + message.len())
        .sum();
    assert_eq!(rope.to_bytes(), wire[taken..]);

    if let Some(timeout) = parse_timeout(wire) {
        assert!(
            parse_timeout(format_timeout(timeout).as_bytes())
                .is_none_or(|written| written >= timeout)
        );
    }
    let status = Status::from_http(http::StatusCode::BAD_REQUEST, wire);
    let read_back = Status::from_trailers(&status.to_trailers()).unwrap();
    assert!(status.message.starts_with(&read_back.message));
});
