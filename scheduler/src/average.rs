use crate::{Time, tuning::MEMORY};

/// A mean that forgets with time, so that one fresh sample outweighs many stale ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Average {
    mean: f64,
    weight: f64,
    updated: Time,
}

impl Average {
    pub fn add(&mut self, now: Time, value: f64, weight: f64) {
        self.weight = self.weight * (-now.since(self.updated).max(0.0) / MEMORY).exp() + weight;
        self.mean += (value - self.mean) * weight / self.weight;
        self.updated = now;
    }

    pub fn divide(&mut self, by: f64) {
        self.mean /= by;
    }

    pub fn get(&self) -> Option<f64> {
        (self.weight > 0.0).then_some(self.mean)
    }

    /// `None` unless it has had a sample after `time`.
    pub fn since(&self, time: Time) -> Option<f64> {
        self.get().filter(|_| self.updated > time)
    }

    pub fn or(&self, default: f64) -> f64 {
        self.get().unwrap_or(default)
    }
}

/// An amount per second, over about the last second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    value: f64,
    updated: Time,
}

impl Rate {
    pub fn add(&mut self, now: Time, amount: f64) {
        *self = Rate { value: (self.at(now) + amount).max(0.0), updated: now };
    }

    pub fn at(&self, now: Time) -> f64 {
        self.value * self.updated.since(now).exp()
    }
}
