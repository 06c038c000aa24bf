//! One binary for all of the testbed's tests, since each costs a link.

mod invariants;
mod scheduling;
