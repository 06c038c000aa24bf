//! The `tidegate` program. Its interface is its command line; this library only lets the
//! workspace's demo and tests run it in their own process.
//!
//! A request passes `serve` (accept), `client` (identify), `grpc` or `rest` (read and scan), `dispatch` (queue, send,
//! retry, account), and returns through the module that read it.

mod admin;
mod base;
mod catalog;
mod cli;
mod client;
mod control;
mod discovery;
mod dispatch;
mod gateway;
mod grpc;
mod identity;
mod metrics;
mod replicas;
mod rest;
mod serve;
mod services;
mod telemetry;
mod tenants;
mod upstream;

#[doc(hidden)]
pub use cli::main;

/// Gives the fuzzer the text parsers, which are otherwise private.
#[cfg(feature = "fuzzing")]
pub fn fuzz_parsers(data: &[u8]) {
    let text = String::from_utf8_lossy(data);
    base::config::fuzz(data);
    metrics::fuzz(&text);
    let _ = base::names::Version::requested(&text);
}
