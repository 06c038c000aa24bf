use std::time::Duration;

use serde::{Deserialize, Deserializer, de::Error};

/// A time with its unit, such as "500ms".
#[derive(Clone, Copy, Debug)]
pub struct Span(pub Duration);

/// Bytes, as a number or with a unit, such as "256MiB".
#[derive(Clone, Copy, Debug)]
pub struct Size(pub usize);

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
