//! gRPC on plain HTTP/2, with messages left as the bytes in which they arrived.

mod channel;
mod framing;
mod timeout;

pub use channel::{Call, CallError, Channel, Reply};
pub use framing::{Prefix, frame, take_message};
pub use timeout::{format_timeout, parse_timeout};

pub const CONTENT_TYPE: http::HeaderValue = http::HeaderValue::from_static("application/grpc");

/// The path of a method of Triton's service.
#[macro_export]
macro_rules! method {
    ($name:literal) => {
        concat!("/inference.GRPCInferenceService/", $name)
    };
}
