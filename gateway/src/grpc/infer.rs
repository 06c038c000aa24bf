//! `ModelInfer`, and the request that it shares with streams.

use http::HeaderMap;
use prost::Message;
use tidegate_protos::{
    Status,
    grpc::{self, CallError, Reply, format_timeout, frame},
    inference::{InferParameter, ModelInferRequest, infer_parameter::ParameterChoice},
    method,
    scan::{RequestHead, ScanError, scan_protobuf},
};

use super::{Call, Reader, Writer, unparsable};
use crate::{
    base::{memory::Body, names::Transport},
    client::Client,
    dispatch::{self, Ending, Exchange, Handled, Job, Leg},
    tenants::Alias,
    upstream::Rpc,
};

/// A `ModelInferRequest` as it arrived, kept for every attempt.
pub struct Outbound {
    pub headers: HeaderMap,
    body: Body,
    pub alias: Option<Box<Alias>>,
}

impl Outbound {
    pub fn new(
        client: &Client,
        head: &RequestHead,
        mut headers: HeaderMap,
        body: Body,
    ) -> Outbound {
        let alias = Alias::of(&client.tenant, head.sequence_id.as_ref());
        if alias.is_some() {
            // The reply will have to be read.
            headers.remove(grpc::ACCEPT_ENCODING);
        }
        Outbound { headers, body, alias }
    }

    /// The last value of a field wins, so changes are appended and the tensors stay untouched.
    pub fn prepare(&self, path: &'static str, leg: &Leg) -> Rpc {
        let mut headers = self.headers.clone();
        if let Some(timeout) = leg.timeout {
            headers.insert(grpc::TIMEOUT, format_timeout(timeout));
        }
        let timeout = leg.queue_timeout.map(|micros| InferParameter {
            parameter_choice: Some(ParameterChoice::Int64Param(micros as i64)),
        });
        let changes = ModelInferRequest {
            // The server then runs what was authorised, however the name was spelt.
            model_name: leg.model.name.clone(),
            model_version: leg.model.version.to_string(),
            parameters: timeout
                .map(|timeout| ("timeout".into(), timeout))
                .into_iter()
                .chain(self.alias.as_deref().map(Alias::as_parameter))
                .collect(),
            ..Default::default()
        };
        let mut message = self.body.bytes.clone();
        message.push(changes.encode_to_vec().into());
        Rpc { path, headers, framed: frame(message, false), reply_limit: leg.reply_limit }
    }

    pub async fn call(&self, path: &'static str, leg: &Leg) -> Result<Reply, CallError> {
        let mut reply = leg.holder.backend.upstream.unary(self.prepare(path, leg)).await?;
        if let Some(alias) = &self.alias {
            alias.restore_reply(&mut reply, path == method!("ModelStreamInfer"));
        }
        Ok(reply)
    }
}

impl Exchange for Outbound {
    type Reply = Reply;

    fn size_of(reply: &Reply) -> usize {
        reply.framed.len()
    }

    async fn send(&self, leg: &Leg) -> Result<(Reply, Ending), CallError> {
        let reply = self.call(method!("ModelInfer"), leg).await?;
        let ending = Ending::Status(reply.status.clone());
        Ok((reply, ending))
    }
}

pub fn scan(body: &Body) -> Result<RequestHead, Status> {
    scan_protobuf(&body.bytes).map_err(|error| match error {
        ScanError::TextTooLong => Status::invalid(error.to_string()),
        _ => unparsable(error),
    })
}

pub async fn unary(
    Call { client, mut headers, began, timeout }: Call,
    reader: Reader,
    mut writer: Writer,
) {
    let work = async {
        let body = reader.only_message(&client).await?;
        let job = Job {
            head: scan(&body)?,
            bytes: body.bytes.len(),
            transport: Transport::Grpc,
            began,
            timeout,
            span: crate::telemetry::begin(&client.gateway, &headers)
                .inspect(|span| span.pass_on(&mut headers)),
        };
        let outbound = Outbound::new(&client, &job.head, headers, body);
        let Handled { reply, report, .. } = dispatch::serve(&client, job, outbound).await;
        let mut reply = reply.unwrap_or_else(|failure| failure.status.into());
        report.add_server_timing(&mut reply.trailers);
        Ok::<_, Status>(reply)
    };
    if let Some(reply) = writer.unless_cancelled(std::pin::pin!(work)).await {
        writer.reply(reply.unwrap_or_else(Reply::from));
    }
}
