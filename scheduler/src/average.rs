use crate::Time;

/// A mean that forgets with time, so that one fresh sample outweighs many stale ones.
#[derive(Clone, Copy, Debug, Default)]
pub struct Average {
    mean: f64,
    weight: f64,
    updated: Time,
}

impl Average {
    /// After five seconds, under 0.1% of the old weight is left.
    const MEMORY: f64 = 0.7;

    pub fn add(&mut self, now: Time, value: f64, weight: f64) {
        self.weight =
            self.weight * (-now.since(self.updated).max(0.0) / Self::MEMORY).exp() + weight;
        self.mean += (value - self.mean) * weight / self.weight;
        self.updated = now;
    }

    pub fn get(&self) -> Option<f64> {
        (self.weight > 0.0).then_some(self.mean)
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
        match self.updated == now {
            true => self.value,
            false => self.value * self.updated.since(now).exp(),
        }
    }
}
