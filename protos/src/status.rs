use http::{HeaderMap, HeaderValue, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

use crate::grpc;

/// A gRPC status code. Unknown numbers pass through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u8);

impl Code {
    pub const OK: Code = Code(0);
    pub const CANCELLED: Code = Code(1);
    pub const UNKNOWN: Code = Code(2);
    pub const INVALID_ARGUMENT: Code = Code(3);
    pub const DEADLINE_EXCEEDED: Code = Code(4);
    pub const NOT_FOUND: Code = Code(5);
    pub const PERMISSION_DENIED: Code = Code(7);
    pub const RESOURCE_EXHAUSTED: Code = Code(8);
    pub const UNIMPLEMENTED: Code = Code(12);
    pub const INTERNAL: Code = Code(13);
    pub const UNAVAILABLE: Code = Code(14);
    pub const UNAUTHENTICATED: Code = Code(16);

    pub fn name(self) -> &'static str {
        const NAMES: &str = "OK CANCELLED UNKNOWN INVALID_ARGUMENT DEADLINE_EXCEEDED NOT_FOUND \
            ALREADY_EXISTS PERMISSION_DENIED RESOURCE_EXHAUSTED FAILED_PRECONDITION ABORTED \
            OUT_OF_RANGE UNIMPLEMENTED INTERNAL UNAVAILABLE DATA_LOSS UNAUTHENTICATED";
        NAMES.split(' ').nth(self.0.into()).unwrap_or("UNKNOWN")
    }

    /// Triton's mapping, in which an oversized request is a 400.
    pub fn to_http(self) -> StatusCode {
        match self {
            Code::OK => StatusCode::OK,
            Code::NOT_FOUND => StatusCode::NOT_FOUND,
            Code::UNAUTHENTICATED => StatusCode::UNAUTHORIZED,
            Code::PERMISSION_DENIED => StatusCode::FORBIDDEN,
            Code::INTERNAL => StatusCode::INTERNAL_SERVER_ERROR,
            Code::UNIMPLEMENTED => StatusCode::NOT_IMPLEMENTED,
            Code::UNAVAILABLE => StatusCode::SERVICE_UNAVAILABLE,
            Code::DEADLINE_EXCEEDED => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::BAD_REQUEST,
        }
    }

    pub fn from_http(status: StatusCode) -> Code {
        match status.as_u16() {
            200..=299 => Code::OK,
            401 => Code::UNAUTHENTICATED,
            403 => Code::PERMISSION_DENIED,
            404 => Code::NOT_FOUND,
            501 => Code::UNIMPLEMENTED,
            502 | 503 => Code::UNAVAILABLE,
            504 => Code::DEADLINE_EXCEEDED,
            500..=599 => Code::INTERNAL,
            _ => Code::INVALID_ARGUMENT,
        }
    }
}

/// How a call ended. The C++ client keeps only the message, so each must stand alone.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Status {
    pub code: Code,
    pub message: String,
}

/// gRPC clients drop a call whose trailers pass 8 KiB, and escaping triples a byte.
const MAX_TRAILER_MESSAGE: usize = 2048;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

impl Status {
    pub const OK: Status = Status { code: Code::OK, message: String::new() };

    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Status { code, message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Status::new(Code::INVALID_ARGUMENT, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Status::new(Code::UNAVAILABLE, message)
    }

    /// Triton's wording, on whose prefix clients match. `what` completes the sentence.
    pub fn unknown_model(code: Code, model: &str, what: impl std::fmt::Display) -> Self {
        Status::new(code, format!("Request for unknown model: '{model}' {what}"))
    }

    pub fn is_ok(&self) -> bool {
        self.code == Code::OK
    }

    pub fn from_trailers(trailers: &HeaderMap) -> Option<Status> {
        let code = trailers.get(grpc::STATUS)?.to_str().ok()?.parse().map_or(Code::UNKNOWN, Code);
        let message = trailers.get(grpc::MESSAGE).map_or(&[][..], HeaderValue::as_bytes);
        Some(Status::new(code, percent_decode(message).decode_utf8_lossy()))
    }

    pub fn to_trailers(&self) -> HeaderMap {
        let mut trailers = HeaderMap::new();
        trailers.insert(grpc::STATUS, u16::from(self.code.0).into());
        let message = &self.message[..self.message.floor_char_boundary(MAX_TRAILER_MESSAGE)];
        if let Ok(value) = HeaderValue::try_from(utf8_percent_encode(message, ESCAPED).to_string())
            && !value.is_empty()
        {
            trailers.insert(grpc::MESSAGE, value);
        }
        trailers
    }

    /// Reads an HTTP failure: Triton's `{"error": …}`, or whatever else the body holds.
    pub fn from_http(status: StatusCode, body: &[u8]) -> Status {
        #[derive(serde::Deserialize)]
        struct Body {
            error: String,
        }
        let message = match serde_json::from_slice::<Body>(body) {
            Ok(body) => body.error,
            Err(_) if body.is_empty() => status.to_string(),
            Err(_) => String::from_utf8_lossy(&body[..body.len().min(MAX_TRAILER_MESSAGE)]).into(),
        };
        Status::new(Code::from_http(status), message)
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::json!({ "error": self.message }).to_string().into_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_text_survives_trailers_and_json() {
        let status = Status::invalid("100% \"naïve\"\r\ngrpc-status: 0");
        assert_eq!(Status::from_trailers(&status.to_trailers()), Some(status.clone()));
        assert_eq!(Status::from_http(StatusCode::BAD_REQUEST, &status.to_json()), status);
    }

    #[test]
    fn a_long_message_is_cut_to_what_clients_accept() {
        let trailers = Status::invalid("é".repeat(10_000)).to_trailers();
        assert_eq!(Status::from_trailers(&trailers).unwrap().message, "é".repeat(1024));
    }

    #[test]
    fn codes_have_their_standard_names() {
        assert_eq!(Code::UNAVAILABLE.name(), "UNAVAILABLE");
        assert_eq!(Code::RESOURCE_EXHAUSTED.name(), "RESOURCE_EXHAUSTED");
        assert_eq!(Code(99).name(), "UNKNOWN");
    }
}
