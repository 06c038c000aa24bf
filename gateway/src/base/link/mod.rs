//! What a gateway says to another or to a node, beyond Triton's protocol. docs/links.md and
//! docs/joining.md have the formats.

pub mod joining;
mod packing;
mod papers;
mod report;
pub mod tunnel;
mod wire;

use http::HeaderValue;
pub use packing::{Packer, Unpacker, kind_of, unpack};
pub use papers::{Papers, Passport, Via};
pub use report::{Hello, Offer, Report, Site};
pub use wire::{Direction, Passage, Wire};

/// An old gateway passes on no call that it does not know, so only a true peer can make these.
pub const HELLO: &str = "/tidegate.Link/Hello";
pub const REPORT: &str = "/tidegate.Link/Report";
/// Carries a call to the HTTP API.
pub const TUNNEL: &str = "/tidegate.Link/Http";

/// The name in a gateway's `ServerMetadata`.
pub const SERVER_NAME: &str = "tidegate";
/// The `grpc-encoding` of a link.
pub const ENCODING: HeaderValue = HeaderValue::from_static("tidegate-zstd");

/// In the refusal of a call that has come back.
pub const LOOP: &str = "the call has passed this gateway before";

/// Drawn at random by each process.
pub type GatewayId = u64;
/// The most gateways that a request or a listing may pass.
pub const MOST_HOPS: usize = 8;

#[cfg(feature = "fuzzing")]
pub fn fuzz(data: &[u8]) {
    papers::fuzz(data);
    joining::fuzz(data);
    packing::fuzz(data);
    if let Ok(report) = <Report as prost::Message>::decode(data) {
        assert!(report.checked(1).models.iter().all(|offer| !offer.path.contains(&1)));
    }
}
