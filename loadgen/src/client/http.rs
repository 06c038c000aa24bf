use bytes::Bytes;
use http::{HeaderValue, Method, Response, header, uri::Authority};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tidegate_protos::{
    Code, Rope, Status,
    inference::{ModelConfig, RepositoryIndexResponse},
    json,
    rest::{JSON_LENGTH, ModelAction},
};

use super::{Failure, LARGEST_REPLY, Model, connect};
use crate::{options::RunOptions, workload::Request};

pub struct Client {
    authority: Authority,
    infer_path: String,
    /// At most one per request that has been in flight at once.
    idle: Mutex<Vec<http1::SendRequest<Full<Rope>>>>,
}

impl Client {
    pub fn new(authority: Authority, options: &RunOptions) -> Client {
        Client {
            authority,
            infer_path: ModelAction::Infer.path(&options.model, &options.version),
            idle: Mutex::default(),
        }
    }

    async fn sender(&self) -> Result<http1::SendRequest<Full<Rope>>, Failure> {
        while let Some(mut sender) = self.take_idle() {
            if sender.ready().await.is_ok() {
                return Ok(sender);
            }
        }
        let handshake = http1::Builder::new()
            .title_case_headers(true)
            .handshake(TokioIo::new(connect(&self.authority).await?));
        let (sender, connection) = Box::pin(handshake).await.map_err(Failure::connection)?;
        tokio::spawn(connection);
        Ok(sender)
    }

    fn take_idle(&self) -> Option<http1::SendRequest<Full<Rope>>> {
        self.idle.lock().pop()
    }

    async fn send(
        &self,
        request: http::request::Builder,
        body: Rope,
    ) -> Result<Response<Bytes>, Failure> {
        let request = request.header(header::HOST, self.authority.as_str()).body(Full::new(body));
        let request = request.map_err(|error| {
            Failure::new("bad request", format!("the model's name cannot stand in a URL: {error}"))
        })?;
        let mut sender = self.sender().await?;
        let (head, body) =
            sender.send_request(request).await.map_err(Failure::connection)?.into_parts();
        let body =
            Limited::new(body, LARGEST_REPLY).collect().await.map_err(Failure::connection)?;
        self.idle.lock().push(sender);
        Ok(Response::from_parts(head, body.to_bytes()))
    }

    async fn fetch(&self, method: Method, path: &str, body: &'static str) -> Result<Bytes, Status> {
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(header::CONTENT_TYPE, "application/json");
        let response = self.send(request, Bytes::from(body).into()).await?;
        if response.status().is_success() {
            Ok(response.into_body())
        } else {
            Err(Status::from_http(response.status(), response.body()))
        }
    }

    async fn get<M: prost::Name + Default>(&self, path: &str) -> Result<M, Status> {
        decode(&self.fetch(Method::GET, path, "").await?)
    }

    pub async fn describe(&self, name: &str, version: &str) -> Result<Model, Status> {
        Ok(Model {
            server: self.get("/v2").await?,
            metadata: self.get(&ModelAction::Metadata.path(name, version)).await?,
            max_batch: match self.get::<ModelConfig>(&ModelAction::Config.path(name, version)).await
            {
                Err(status) if [Code::NOT_FOUND, Code::UNIMPLEMENTED].contains(&status.code) => {
                    None
                }
                config => Some(config?.max_batch_size.max(0) as u32),
            },
        })
    }

    pub async fn ready_models(&self) -> Result<Vec<String>, Status> {
        let entries = self.fetch(Method::POST, "/v2/repository/index", r#"{"ready":true}"#).await?;
        let index: RepositoryIndexResponse =
            decode(&[b"{\"models\":", &entries[..], b"}"].concat())?;
        Ok(index.models.into_iter().map(|model| model.name).collect())
    }

    /// Uses Triton's binary tensor extension, in both directions.
    pub async fn infer(&self, request: &Request<'_>) -> Result<Option<HeaderValue>, Failure> {
        let inputs = request.tensors.iter().map(|tensor| {
            json!({ "name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape, "parameters": { "binary_data_size": tensor.data.len() } })
        });
        let head = json!({ "inputs": inputs.collect::<Value>(), "parameters": { "binary_data_output": true } }).to_string();
        let builder = http::Request::post(&self.infer_path)
            .header(JSON_LENGTH, head.len())
            .header(header::CONTENT_TYPE, "application/octet-stream");
        let mut body = Rope::from(head.into_bytes());
        request.tensors.iter().for_each(|tensor| body.push(tensor.data.clone()));
        let mut response = self.send(builder, body).await?;
        match response.status() {
            status if status.is_success() => Ok(response.headers_mut().remove("server-timing")),
            status => Err(Failure::new(
                format!("HTTP {}", status.as_u16()),
                Status::from_http(status, response.body()),
            )),
        }
    }
}

fn decode<M: prost::Name + Default>(body: &[u8]) -> Result<M, Status> {
    json::decode(body).map_err(|error| {
        Status::new(Code::INTERNAL, format!("the server's reply is not KServe JSON: {error}"))
    })
}
