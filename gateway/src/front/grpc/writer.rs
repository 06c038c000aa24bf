use std::{future::poll_fn, sync::Arc};

use h2::{SendStream, server::SendResponse};
use http::{HeaderMap, HeaderValue, Response, header};
use parking_lot::Mutex;
use tidegate_protos::{
    Rope, Status,
    grpc::{ACCEPT_ENCODING, CONTENT_TYPE, Reply},
};

use crate::base::memory::{Account, Backlog, Outgoing};

/// Answers one call. Sending fails only if the client has gone, and then nothing is left to do.
pub struct Writer {
    respond: SendResponse<Outgoing>,
    account: Arc<Account>,
}

pub struct StreamWriter {
    /// Shared by the messages in progress, all on one task.
    stream: Mutex<SendStream<Outgoing>>,
    backlog: Backlog,
    account: Arc<Account>,
}

impl Writer {
    pub fn new(respond: SendResponse<Outgoing>, account: &Arc<Account>) -> Writer {
        Writer { respond, account: account.clone() }
    }

    /// Runs `work`, or drops it as soon as the client cancels.
    pub async fn unless_cancelled<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            _ = poll_fn(|cx| self.respond.poll_reset(cx)) => None,
            result = work => Some(result),
        }
    }

    fn begin(&mut self, mut headers: HeaderMap, ends: bool) -> Option<SendStream<Outgoing>> {
        headers.insert(header::CONTENT_TYPE, CONTENT_TYPE);
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity, deflate, gzip"));
        let mut response = Response::new(());
        *response.headers_mut() = headers;
        self.respond.send_response(response, ends).ok()
    }

    pub fn reply(mut self, Reply { headers, framed, trailers, .. }: Reply) {
        if headers.is_empty() && framed.is_empty() {
            self.begin(trailers, true);
        } else if let Some(mut stream) = self.begin(headers, false) {
            if !framed.is_empty() {
                let _ = stream.send_data(Outgoing::new(framed, &self.account), false);
            }
            let _ = stream.send_trailers(trailers);
        }
    }

    pub fn into_stream(mut self, headers: HeaderMap) -> Option<StreamWriter> {
        let (stream, backlog) = (self.begin(headers, false)?.into(), Backlog::new(&self.account));
        Some(StreamWriter { stream, backlog, account: self.account })
    }
}

impl StreamWriter {
    pub fn send(&self, framed: Rope) {
        if !framed.is_empty() {
            let _ = self.stream.lock().send_data(Outgoing::new(framed, &self.account), false);
        }
    }

    /// For replies whose server can be made to wait.
    pub async fn send_when_read(&self, framed: Rope) {
        let outgoing = self.backlog.admit(Outgoing::new(framed, &self.account)).await;
        let _ = self.stream.lock().send_data(outgoing, false);
    }

    pub async fn cancelled(&self) {
        let _ = poll_fn(|cx| self.stream.lock().poll_reset(cx)).await;
    }

    pub fn finish(&self, status: &Status) {
        let _ = self.stream.lock().send_trailers(status.to_trailers());
    }
}
