//! Tokens, as callers send them and as the gateway keeps them.

use http::{HeaderMap, header};

pub const ADMIN_TOKEN_VARIABLE: &str = "TIDEGATE_ADMIN_TOKEN";
pub const READ_TOKEN_VARIABLE: &str = "TIDEGATE_READ_TOKEN";

/// Tokens are kept and compared as these, so that a lookup's time says nothing about any.
pub type Digest = [u8; 32];

/// A request's `authorization`. It has no `Debug`, so that no log can hold it.
#[derive(Clone, Default)]
pub struct Credential(Option<Box<[u8]>>);

impl Credential {
    /// Takes it out of the headers, which may then go on to a server.
    pub fn take(headers: &mut HeaderMap) -> Credential {
        headers.remove(header::PROXY_AUTHORIZATION);
        let header::Entry::Occupied(entry) = headers.entry(header::AUTHORIZATION) else {
            return Credential(None);
        };
        // Two of them are as wrong as an empty one.
        let only = entry.iter().nth(1).is_none().then(|| entry.get().as_bytes().into());
        entry.remove();
        Credential(Some(only.unwrap_or_default()))
    }

    pub fn is_given(&self) -> bool {
        self.0.is_some()
    }

    pub fn bearer_token(&self) -> Option<&str> {
        let (scheme, token) = str::from_utf8(self.0.as_ref()?).ok()?.trim().split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| token.trim_start())
    }

    pub fn is_same(&self, other: &Credential) -> bool {
        match (&self.0, &other.0) {
            (Some(a), Some(b)) => aws_lc_rs::constant_time::verify_slices_are_equal(a, b).is_ok(),
            (a, b) => a.is_none() && b.is_none(),
        }
    }
}

pub fn digest(token: &[u8]) -> Digest {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, token);
    digest.as_ref().try_into().expect("SHA-256 has 32 bytes")
}

/// A token as an operator writes it: plain, or as `sha256:` and its digest.
pub fn parse_token(token: &str) -> Result<Digest, &'static str> {
    let mut hash = [0; 32];
    match token.strip_prefix("sha256:") {
        Some(digits) => hex::decode_to_slice(digits, &mut hash)
            .map(|()| hash)
            .map_err(|_| "`sha256:` must be followed by 64 hex digits"),
        None if !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Ok(digest(token.as_bytes()))
        }
        None => Err("a token must be one word of ASCII characters"),
    }
}

pub fn token_from_environment(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty())
}
