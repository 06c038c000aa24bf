//! The `tidegate` program. Its interface is its command line; this library only lets the
//! workspace's demo and tests run it in their own process.
//!
//! Each layer uses only those below it: `app`, `front`, `calls`, `services`, `upstream`, `base`.
//! docs/architecture.md follows a request through them.

mod app;
mod base;
mod calls;
mod front;
mod services;
mod upstream;

#[doc(hidden)]
pub use app::main;

/// Gives the fuzzer the text parsers, which are otherwise private.
#[cfg(feature = "fuzzing")]
pub fn fuzz_parsers(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    base::config::fuzz(data);
    base::link::fuzz(data);
    calls::scrape::fuzz(&text);
    let _ = base::names::Version::requested(&text);
}
