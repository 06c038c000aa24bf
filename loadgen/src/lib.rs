//! The `loadgen` program. Its interface is its command line; this library is not a stable API.

mod cli;
mod client;
mod data;
mod engine;
#[cfg(any(test, feature = "fuzzing"))]
mod fuzz;
mod model;
mod output;
mod plan;
mod result;
mod sites;
mod sweep;
mod verdict;

use anyhow::Context;
#[doc(hidden)]
pub use cli::main;
#[cfg(feature = "fuzzing")]
pub use fuzz::fuzz_parsers;

/// The first line that is neither blank nor a comment.
fn read_token(path: &std::path::Path) -> anyhow::Result<String> {
    let text = tidegate_protos::text::read(path)
        .with_context(|| format!("cannot read {}", path.display()))?;
    let token = text.lines().map(str::trim).find(|line| !line.is_empty() && !line.starts_with('#'));
    token.map(String::from).with_context(|| format!("{} holds no token", path.display()))
}
