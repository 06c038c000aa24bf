use std::{str::FromStr, time::Duration};

use serde::{Deserialize, Deserializer, de::Error};

/// A time with its unit, such as "500ms".
#[derive(Clone, Copy, Debug)]
pub struct Span(pub Duration);

/// Bytes, as a number or with a unit, such as "256MiB".
#[derive(Clone, Copy, Debug)]
pub struct Size(pub usize);

/// Bytes a second, written as "40Mbit/s" or "5MB/s".
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidth(pub f64);

/// Longer than any setting needs, and safe to add to an instant.
const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);

fn as_text<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => text.trim().into(),
        other => other.to_string(),
    })
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = as_text(deserializer)?;
        match humantime::parse_duration(&text) {
            Ok(duration) if duration <= LONGEST => Ok(Span(duration)),
            Ok(_) => Err(Error::custom(format_args!("`{text}` is more than a year"))),
            Err(_) => Err(Error::custom(format_args!(
                "`{text}` is not a time with a unit, such as \"60s\" or \"500ms\""
            ))),
        }
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = as_text(deserializer)?;
        let bytes = text
            .parse::<bytesize::ByteSize>()
            .ok()
            .and_then(|size| isize::try_from(size.as_u64()).ok());
        let invalid = || Error::custom(format_args!("`{text}` is not a size, such as \"256MiB\""));
        bytes.map(|bytes| Size(bytes as usize)).ok_or_else(invalid)
    }
}

impl FromStr for Bandwidth {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let amount =
            ["/s", "ps"].iter().find_map(|per_second| text.trim().strip_suffix(per_second));
        let amount = amount.unwrap_or(text.trim());
        let of_bits = ["bits", "bit", "b"].iter().find_map(|bit| amount.strip_suffix(bit));
        let parse =
            |text: &str| Some(text.trim().parse::<bytesize::ByteSize>().ok()?.as_u64() as f64);
        let bytes = match of_bits {
            // People write "mb/s" for either.
            Some(size) if amount.ends_with('b') && size.ends_with(['m', 'g']) => None,
            Some(size) => parse(size).map(|bits| bits / 8.0),
            None => parse(amount).filter(|_| amount.ends_with('B')),
        };
        match bytes {
            Some(bytes) if (8e3..=1e12).contains(&bytes) => Ok(Bandwidth(bytes)),
            Some(_) => Err(format!("`{text}` is not between 64kbit/s and 8Tbit/s")),
            None => Err(format!("`{text}` is not a bandwidth, such as \"40Mbit/s\" or \"5MB/s\"")),
        }
    }
}

impl<'de> Deserialize<'de> for Bandwidth {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        as_text(deserializer)?.parse().map_err(Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bandwidth_says_whether_it_is_in_bits_or_bytes() {
        for text in
            ["40Mbit/s", "40 Mbps", " 40Mb/s ", "0.04Gbit/s", "40mbit", "5MB/s", "5000 kBps"]
        {
            assert_eq!(text.parse(), Ok(Bandwidth(5e6)), "{text}");
        }
        for text in ["40", "40M", "40M/s", "40mb/s", "0Mbit/s", "-1Mbit/s", "fast", ""] {
            assert!(text.parse::<Bandwidth>().is_err(), "{text}");
        }
    }
}
