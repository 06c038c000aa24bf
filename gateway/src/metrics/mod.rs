//! The page that Prometheus reads.

mod scrape;
mod tenants;
mod upstream;

pub use scrape::scrape;
pub use tenants::visible_to;
pub use upstream::Cache;
#[cfg(feature = "fuzzing")]
pub use upstream::fuzz;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
