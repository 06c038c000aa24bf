use std::time::Duration;

use http::HeaderValue;

/// Unit letters with their length in nanoseconds, finest first.
const UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];

/// Reads `grpc-timeout`. A malformed value, or one of centuries, is no deadline.
pub fn parse_timeout(value: &[u8]) -> Option<Duration> {
    let (letter, digits) = value.split_last()?;
    let (_, nanos) = UNITS.iter().find(|(unit, _)| unit == letter)?;
    let count: u64 = std::str::from_utf8(digits).ok()?.parse().ok()?;
    count.checked_mul(*nanos).map(Duration::from_nanos)
}

/// Writes `grpc-timeout` in the finest unit that fits its eight digits, rounding up.
pub fn format_timeout(timeout: Duration) -> HeaderValue {
    let text = UNITS
        .iter()
        .map(|&(unit, nanos)| (timeout.as_nanos().div_ceil(nanos.into()), char::from(unit)))
        .find(|(count, _)| *count < 100_000_000)
        .map_or_else(|| "99999999H".into(), |(count, unit)| format!("{count}{unit}"));
    HeaderValue::try_from(text).expect("digits and a letter")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_every_scale() {
        assert_eq!(parse_timeout(b"300S"), Some(Duration::from_secs(300)));
        assert_eq!(format_timeout(Duration::from_secs(300)), "300000m");
        assert_eq!(format_timeout(Duration::from_millis(1)), "1000000n");
        assert_eq!(format_timeout(Duration::MAX), "99999999H");
    }

    #[test]
    fn absurd_values_are_no_deadline() {
        for value in ["", "S", "5", "-1S", "1.5S", "99999999H", "9999999999999999999999n"] {
            assert_eq!(parse_timeout(value.as_bytes()), None, "{value}");
        }
    }
}
