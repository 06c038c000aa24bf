//! Learns how long a batch takes.

use crate::{
    Time,
    average::Average,
    tuning::{ESTABLISHED, LEAST_SPREAD, MOST_CORRECTION, MOST_SIZES, MOST_WEIGHT, SHAPE_MEMORY},
};

/// A batch of `size` takes `fixed + per_unit * size` seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Curve {
    pub fixed: f64,
    pub per_unit: f64,
}

impl Curve {
    pub fn seconds(self, size: f64) -> f64 {
        self.fixed + self.per_unit * size
    }

    pub fn times(self, factor: f64) -> Curve {
        Curve { fixed: self.fixed * factor, per_unit: self.per_unit * factor }
    }

    /// One that is nowhere above either.
    pub fn least(self, other: Curve) -> Curve {
        Curve { fixed: self.fixed.min(other.fixed), per_unit: self.per_unit.min(other.per_unit) }
    }
}

/// The curve has a level and a shape. The level follows the latest batches, so that a change of
/// speed shows within a second or two. The shape needs batches of different sizes, which a
/// saturated server may not run for hours, so it is remembered apart from the level.
#[derive(Debug, Default)]
pub struct Speed {
    size: Average,
    seconds: Average,
    buckets: Vec<Bucket>,
    /// How many times slower the server is than when its first bucket was made.
    drift: Average,
    /// `fixed / per_unit`: the size at which half of a batch's time is overhead.
    overhead: Option<f64>,
}

/// Batches of about one size, with their time corrected for drift.
#[derive(Debug)]
struct Bucket {
    index: i32,
    size: f64,
    seconds: f64,
    count: f64,
    /// Seconds for which batches of this size have been coming.
    watched: f64,
    updated: Time,
}

impl Speed {
    /// Like `observe`, for batches that are too uncertain to shape the curve. Returns whether they make sense.
    pub fn observe_level(&mut self, now: Time, size: f64, seconds: f64, count: f64) -> bool {
        let is_valid = size > 0.0 && seconds > 0.0 && count > 0.0;
        if is_valid {
            self.size.add(now, size, count);
            self.seconds.add(now, seconds, count);
        }
        is_valid
    }

    /// Records `count` batches of `size` that took `seconds` each.
    pub fn observe(&mut self, now: Time, size: f64, seconds: f64, count: f64) {
        if !self.observe_level(now, size, seconds, count) {
            return;
        }

        let index = (size.log2() * 2.0).round() as i32;
        let overhead = self.overhead.unwrap_or(size);
        let Some(bucket) = self.buckets.iter_mut().find(|bucket| bucket.index == index) else {
            if self.buckets.len() == MOST_SIZES {
                self.buckets.sort_by_key(|bucket| std::cmp::Reverse(bucket.updated));
                self.buckets.pop();
            }
            let seconds = seconds / self.drift.or(1.0);
            let bucket = Bucket { index, size, seconds, count, watched: 0.0, updated: now };
            return self.buckets.push(bucket);
        };
        if bucket.count >= ESTABLISHED.0 && bucket.watched >= ESTABLISHED.1 {
            let usual = bucket.seconds * (overhead + size) / (overhead + bucket.size);
            self.drift.add(now, seconds / usual, count);
        }
        // Buckets move by time and not by count, or a busy one would take up a change of speed
        // before the drift could, and pass it off as shape.
        let elapsed = now.since(bucket.updated).clamp(1e-6, ESTABLISHED.1);
        bucket.watched = (bucket.watched + elapsed).min(SHAPE_MEMORY);
        let share = (elapsed / bucket.watched).min(count / (bucket.count + count));
        bucket.size += (size - bucket.size) * share;
        bucket.seconds += (seconds / self.drift.or(1.0) - bucket.seconds) * share;
        bucket.count = (bucket.count + count).min(MOST_WEIGHT);
        bucket.updated = now;
    }

    /// Fits the shape by least squares on relative errors, if the sizes seen allow it.
    pub fn refit(&mut self, now: Time) {
        let (mut total, mut size, mut seconds, mut squares, mut products) =
            (0.0, 0.0, 0.0, 0.0, 0.0);
        let (mut smallest, mut largest) = (f64::MAX, 0.0f64);
        for bucket in &self.buckets {
            let freshness = (-now.since(bucket.updated) / SHAPE_MEMORY).exp();
            if freshness < 0.1 {
                continue;
            }
            let weight = freshness * bucket.count.min(MOST_WEIGHT) / bucket.seconds.powi(2);
            total += weight;
            size += weight * bucket.size;
            seconds += weight * bucket.seconds;
            squares += weight * bucket.size * bucket.size;
            products += weight * bucket.size * bucket.seconds;
            (smallest, largest) = (smallest.min(bucket.size), largest.max(bucket.size));
        }
        if largest < LEAST_SPREAD * smallest {
            return;
        }
        let per_unit = (total * products - size * seconds) / (total * squares - size * size);
        let fixed = (seconds - per_unit * size) / total;
        if !fixed.is_finite() {
            return;
        }
        // A flat curve only shows that overhead dominates at the sizes seen so far.
        let flat = MOST_CORRECTION * largest;
        self.overhead =
            Some(if per_unit > 0.0 { (fixed / per_unit).clamp(0.0, flat) } else { flat });
    }

    pub fn usual_size(&self) -> f64 {
        self.size.or(1.0)
    }

    pub fn overhead(&self) -> Option<f64> {
        self.overhead
    }

    pub fn curve(&self) -> Option<Curve> {
        let (size, seconds) = (self.size.get()?, self.seconds.get()?);
        // Until the shape is known, a slow server must not be expected to gain from a long queue.
        let overhead = self.overhead.unwrap_or(0.0);
        let per_unit = seconds / (overhead + size);
        Some(Curve { fixed: per_unit * overhead, per_unit })
    }

    /// Forgets every sample, and keeps the shape as a first guess.
    pub fn restart(&mut self) {
        *self = Speed { overhead: self.overhead, ..Speed::default() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TRUTH: Curve = Curve { fixed: 0.006, per_unit: 0.0005 };

    /// Runs batches of `sizes` in rotation for `seconds`, at `slowdown` times the true time.
    fn run(speed: &mut Speed, now: &mut Time, sizes: &[f64], slowdown: f64, seconds: f64) {
        let end = now.plus(seconds);
        for &size in sizes.iter().cycle() {
            let took = TRUTH.seconds(size) * slowdown;
            *now = now.plus(took);
            speed.observe(*now, size, took, 1.0);
            speed.refit(*now);
            if *now >= end {
                break;
            }
        }
    }

    fn assert_near(speed: &Speed, slowdown: f64, tolerance: f64) {
        for size in [1.0, 16.0, 128.0] {
            let ratio = speed.curve().unwrap().seconds(size) / (TRUTH.seconds(size) * slowdown);
            assert!((ratio - 1.0).abs() < tolerance, "off by {ratio} at size {size}");
        }
    }

    #[test]
    fn learns_both_terms() {
        let (mut speed, mut now) = (Speed::default(), Time(0));
        run(&mut speed, &mut now, &[2.0, 9.0, 40.0], 1.0, 1.0);
        assert_near(&speed, 1.0, 0.01);
    }

    #[test]
    fn one_size_gives_no_shape() {
        let (mut speed, mut now) = (Speed::default(), Time(0));
        run(&mut speed, &mut now, &[16.0], 1.0, 1.0);
        assert_eq!(speed.overhead(), None);
    }

    #[test]
    fn follows_a_slowdown_and_a_recovery_within_five_seconds() {
        let (mut speed, mut now) = (Speed::default(), Time(0));
        run(&mut speed, &mut now, &[2.0, 9.0, 40.0], 1.0, 20.0);
        run(&mut speed, &mut now, &[2.0, 9.0, 40.0], 4.0, 5.0);
        assert_near(&speed, 4.0, 0.1);
        run(&mut speed, &mut now, &[2.0, 9.0, 40.0], 1.0, 5.0);
        assert_near(&speed, 1.0, 0.1);
    }

    #[test]
    fn a_change_of_speed_at_one_size_leaves_the_shape_alone() {
        let (mut speed, mut now) = (Speed::default(), Time(0));
        run(&mut speed, &mut now, &[2.0, 9.0, 40.0], 1.0, 20.0);
        run(&mut speed, &mut now, &[2.0], 0.5, 5.0);
        assert_near(&speed, 0.5, 0.1);
    }

    #[test]
    fn keeps_the_shape_through_an_hour_of_full_batches() {
        let (mut speed, mut now) = (Speed::default(), Time(0));
        run(&mut speed, &mut now, &[2.0, 9.0, 40.0], 1.0, 1.0);
        run(&mut speed, &mut now, &[40.0], 1.0, 3600.0);
        assert_near(&speed, 1.0, 0.01);
    }
}
