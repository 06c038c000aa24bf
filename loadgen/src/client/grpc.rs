use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue, uri::Authority};
use prost::{Message, encoding::encode_varint};
use tidegate_protos::{
    Code, Rope, Status,
    grpc::{Channel, format_timeout, frame},
    inference::{model_infer_request::InferInputTensor, *},
    method,
};
use tokio::sync::Mutex;

use super::{Failure, LARGEST_REPLY, Model, connect};
use crate::{options::RunOptions, workload::Request};

/// The key of `raw_input_contents`.
const RAW_INPUT_KEY: u8 = 7 << 3 | 2;

pub struct Client {
    authority: Authority,
    channels: Vec<Mutex<Channel>>,
    turn: AtomicUsize,
    id_prefix: Option<String>,
    model: (String, String),
    timeout: Option<Duration>,
}

async fn open(authority: &Authority) -> Result<Channel, Failure> {
    Channel::open(connect(authority).await?, authority.clone()).await.map_err(Failure::connection)
}

impl Client {
    pub async fn connect(authority: Authority, options: &RunOptions) -> Result<Client, Failure> {
        let opening = futures_util::stream::iter(0..options.connections)
            .map(|_| open(&authority))
            .buffer_unordered(64);
        let channels = opening.map_ok(Mutex::new).try_collect().await?;
        Ok(Client {
            authority,
            channels,
            turn: 0.into(),
            id_prefix: options.id_prefix.clone(),
            model: (options.model.clone(), options.version.clone()),
            timeout: options.timeout,
        })
    }

    async fn channel(&self) -> Result<Channel, Failure> {
        let mut channel = self.channels
            [self.turn.fetch_add(1, Ordering::Relaxed) % self.channels.len()]
        .lock()
        .await;
        if channel.is_closed() {
            *channel = Box::pin(open(&self.authority)).await?;
        }
        Ok(channel.clone())
    }

    pub async fn describe(&self, name: &str, version: &str) -> Result<Model, Status> {
        let (channel, named) = (
            self.channel().await?,
            ModelMetadataRequest { name: name.into(), version: version.into() },
        );
        Ok(Model {
            server: channel.ask(method!("ServerMetadata"), &()).await?,
            metadata: channel.ask(method!("ModelMetadata"), &named).await?,
            max_batch: match channel
                .ask::<ModelConfigResponse>(method!("ModelConfig"), &named)
                .await
            {
                Err(status) if status.code == Code::UNIMPLEMENTED => None,
                reply => reply?.config.map(|config| config.max_batch_size.max(0) as u32),
            },
        })
    }

    pub async fn ready_models(&self) -> Result<Vec<String>, Status> {
        let request = RepositoryIndexRequest { ready: true, ..Default::default() };
        let index: RepositoryIndexResponse =
            self.channel().await?.ask(method!("RepositoryIndex"), &request).await?;
        Ok(index.models.into_iter().map(|model| model.name).collect())
    }

    pub async fn infer(&self, request: &Request<'_>) -> Result<Option<HeaderValue>, Failure> {
        let mut headers = HeaderMap::new();
        if let Some(timeout) = self.timeout {
            headers.insert("grpc-timeout", format_timeout(timeout));
        }
        let (channel, framed) = (self.channel().await?, frame(self.encode(request), false));
        let mut reply = channel
            .unary(method!("ModelInfer"), headers, framed, LARGEST_REPLY)
            .await
            .map_err(Failure::connection)?;
        match reply.status.code {
            Code::OK if reply.framed.is_empty() => {
                Err(Failure::new("empty reply", "the server said OK and sent no message"))
            }
            Code::OK => Ok(reply.trailers.remove("server-timing")),
            code => Err(Failure::new(code.name(), reply.status.message)),
        }
    }

    /// Tensors follow the encoded head as they are.
    fn encode(&self, request: &Request) -> Rope {
        let inputs = request.tensors.iter().map(|tensor| InferInputTensor {
            name: tensor.name.into(),
            datatype: tensor.datatype.into(),
            shape: tensor.shape.clone(),
            ..Default::default()
        });
        let (model_name, model_version) = self.model.clone();
        let mut head = ModelInferRequest {
            id: self
                .id_prefix
                .as_ref()
                .map(|prefix| format!("{prefix}{}", self.turn.load(Ordering::Relaxed)))
                .unwrap_or_default(),
            model_name,
            model_version,
            inputs: inputs.collect(),
            ..Default::default()
        }
        .encode_to_vec();
        let mut message = Rope::default();
        for tensor in &request.tensors {
            head.push(RAW_INPUT_KEY);
            encode_varint(tensor.data.len() as u64, &mut head);
            message.push(std::mem::take(&mut head).into());
            message.push(tensor.data.clone());
        }
        message
    }
}
