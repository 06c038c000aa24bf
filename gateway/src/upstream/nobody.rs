//! What is behind the stand-in for a pool without servers.

use std::{future::ready, time::Duration};

use futures_util::future::BoxFuture;
use http::{Request, Response};
use tidegate_protos::{
    Rope,
    grpc::{CallError, Reply},
};

use super::{Chunks, Messages, Pending, Probed, Replies, Rpc, Upstream};

pub struct Nobody;

const REASON: &str = "the pool has no server";

fn unsent<T: Send + 'static>() -> Pending<'static, T> {
    Box::pin(ready(Err(CallError::Unsent(REASON.into()))))
}

impl Upstream for Nobody {
    fn unary(&self, _: Rpc) -> Pending<'_, Reply> {
        unsent()
    }

    fn stream(&self, _: Rpc, _: Option<Messages>) -> Pending<'_, Replies> {
        unsent()
    }

    fn http(&self, _: Request<Rope>) -> Pending<'_, Response<Chunks>> {
        unsent()
    }

    fn metrics(&self) -> Pending<'_, Response<Chunks>> {
        unsent()
    }

    fn probe(&self, _: Duration) -> BoxFuture<'_, Probed> {
        Box::pin(ready(Probed::Down(REASON.into())))
    }

    fn is_down(&self, _: Duration) -> BoxFuture<'_, bool> {
        Box::pin(ready(true))
    }

    fn diagnose(&self, _: bool, _: Duration) -> BoxFuture<'_, Option<String>> {
        Box::pin(ready(None))
    }
}
