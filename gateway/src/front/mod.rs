//! Sockets, and how gRPC, HTTP and the admin API spell their calls.

pub mod admin;
pub mod api;
pub mod grpc;
pub mod ports;
pub mod rest;
pub mod scrape;
