//! Clients whose every reply is checked against its request. They use tonic and hyper, and so
//! share no framing code with the gateway.

use std::net::SocketAddr;

use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use tidegate_emulator::expected_output;
use tidegate_protos::{
    inference::{
        grpc_inference_service_client::GrpcInferenceServiceClient,
        model_infer_request::InferInputTensor, *,
    },
    rest::JSON_LENGTH,
};
use tokio::sync::mpsc;
use tonic::transport::Channel;

pub type GrpcClient = GrpcInferenceServiceClient<Channel>;

pub async fn connect_grpc(address: SocketAddr) -> anyhow::Result<GrpcClient> {
    Ok(GrpcClient::new(Channel::from_shared(format!("http://{address}"))?.connect().await?))
}

/// A request to the emulator's `echo` model, with data that no other `number` has.
pub fn echo_request(number: u64, words: usize) -> ModelInferRequest {
    let input = InferInputTensor {
        name: "INPUT".into(),
        datatype: "FP32".into(),
        shape: vec![1, 2 * words as i64],
        ..Default::default()
    };
    let data = number.to_le_bytes().repeat(words).into();
    ModelInferRequest {
        model_name: "echo".into(),
        id: number.to_string(),
        inputs: vec![input],
        raw_input_contents: vec![data],
        ..Default::default()
    }
}

pub enum Client {
    Unary(GrpcClient),
    Stream(mpsc::Sender<ModelInferRequest>, Box<tonic::Streaming<ModelStreamInferResponse>>),
    Http(http1::SendRequest<Full<Bytes>>),
}

impl Client {
    pub async fn stream(mut grpc: GrpcClient) -> anyhow::Result<Client> {
        let (sender, mut requests) = mpsc::channel(1);
        let replies = grpc
            .model_stream_infer(futures_util::stream::poll_fn(move |cx| requests.poll_recv(cx)))
            .await?;
        Ok(Client::Stream(sender, Box::new(replies.into_inner())))
    }

    pub async fn http(address: SocketAddr) -> anyhow::Result<Client> {
        let stream = tokio::net::TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(hyper_util::rt::TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Client::Http(sender))
    }

    /// Sends an [`echo_request`], and fails unless the reply is the one for it.
    pub async fn check(&mut self, request: ModelInferRequest) -> anyhow::Result<()> {
        let (id, expected) =
            (request.id.clone(), expected_output("echo", "1", &request.raw_input_contents, 4));
        let output = |mut response: ModelInferResponse| {
            response.raw_output_contents.pop().unwrap_or_default()
        };
        let output = match self {
            Client::Unary(grpc) => output(grpc.model_infer(request).await?.into_inner()),
            Client::Stream(requests, replies) => {
                requests.send(request).await?;
                let reply = replies.message().await?.context("the stream ended")?;
                output(
                    reply
                        .infer_response
                        .filter(|_| reply.error_message.is_empty())
                        .context(reply.error_message)?,
                )
            }
            Client::Http(sender) => {
                let post = http::Request::post("/v2/models/echo/infer")
                    .header("host", "gateway")
                    .header(JSON_LENGTH, 0);
                sender.ready().await?;
                let (head, body) = sender
                    .send_request(post.body(request.raw_input_contents[0].clone().into())?)
                    .await?
                    .into_parts();
                let body = body.collect().await?.to_bytes();
                if !head.status.is_success() {
                    bail!("{}: {}", head.status, String::from_utf8_lossy(&body));
                }
                body.slice(body.len().saturating_sub(expected.len())..)
            }
        };
        ensure!(output == expected, "request {id} got another request's reply");
        Ok(())
    }
}
