//! From a listening socket to a connection that one of the protocols serves.

mod accept;
mod listeners;
mod proxy_header;
mod watchers;
mod workers;

pub use accept::Fronts;
pub use listeners::Listeners;
pub use workers::Workers;
