//! What work costs, and how much of it a server should hold.

mod budget;
mod calibration;
mod meter;
mod observer;
mod speed;

pub use budget::{Budget, Setting};
pub use calibration::{Calibration, Served};
pub use meter::{Company, Gap, Meter};
pub use observer::{Mark, Observer};
pub use speed::Curve;
