//! gRPC on plain HTTP/2, with messages left as the bytes in which they arrived.

mod channel;
mod cork;
mod framing;
mod timeout;

pub use channel::{Call, CallError, Channel, Reply};
pub use framing::{Prefix, frame, take_message};
use http::HeaderName;
pub use timeout::{format_timeout, parse_timeout};

pub const CONTENT_TYPE: http::HeaderValue = http::HeaderValue::from_static("application/grpc");

pub const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");
pub const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
pub const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub const STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub const TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// The path of a method of Triton's service.
#[macro_export]
macro_rules! method {
    ($name:literal) => {
        concat!("/inference.GRPCInferenceService/", $name)
    };
}
