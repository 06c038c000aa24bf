use std::{ops::Add, time::Duration};

/// Nanoseconds since an origin of the caller's choice. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Time {
    pub const NEVER: Time = Time(i64::MAX as u64);

    /// `seconds` may be negative.
    pub fn plus(self, seconds: f64) -> Time {
        Time(self.0.saturating_add_signed((seconds * 1e9) as i64))
    }

    /// Seconds since `earlier`; negative if that is later.
    pub fn since(self, earlier: Time) -> f64 {
        self.0.wrapping_sub(earlier.0) as i64 as f64 * 1e-9
    }
}

impl Add<Duration> for Time {
    type Output = Time;

    fn add(self, duration: Duration) -> Time {
        // Stays where `since` is exact: 292 years.
        Time((u128::from(self.0) + duration.as_nanos()).min(i64::MAX as u128) as u64)
    }
}
