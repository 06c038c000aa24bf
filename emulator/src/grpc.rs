//! The gRPC port, on tonic, so that it shares no framing code with the gateway that it tests.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use tidegate_protos::inference::{
    grpc_inference_service_server::{GrpcInferenceService, GrpcInferenceServiceServer},
    infer_parameter::ParameterChoice,
    *,
};
use tonic::{Request, Response, Streaming, codec::CompressionEncoding, codegen::BoxStream};

use crate::server::Server;

/// Messages of one stream that may be in progress.
const STREAM_DEPTH: usize = 256;

type Reply<T> = Result<Response<T>, tonic::Status>;

pub struct Service(Arc<Server>);

pub fn service(server: Arc<Server>) -> GrpcInferenceServiceServer<Service> {
    GrpcInferenceServiceServer::new(Service(server))
        .max_decoding_message_size(i32::MAX as usize)
        .accept_compressed(CompressionEncoding::Gzip)
        .accept_compressed(CompressionEncoding::Deflate)
}

impl Service {
    async fn answer<T>(
        &self,
        work: impl AsyncFnOnce(&Server) -> Result<T, tidegate_protos::Status>,
    ) -> Reply<T> {
        let result = async { self.0.enter().await.map(|()| work(&self.0))?.await }.await;
        result
            .map(Response::new)
            .map_err(|status| tonic::Status::new(i32::from(status.code.0).into(), status.message))
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for Service {
    async fn server_live(&self, _: Request<ServerLiveRequest>) -> Reply<ServerLiveResponse> {
        self.answer(async |_| Ok(ServerLiveResponse { live: true })).await
    }

    async fn server_ready(&self, _: Request<ServerReadyRequest>) -> Reply<ServerReadyResponse> {
        self.answer(async |_| Ok(ServerReadyResponse { ready: true })).await
    }

    async fn model_ready(&self, request: Request<ModelReadyRequest>) -> Reply<ModelReadyResponse> {
        let ModelReadyRequest { name, version } = request.into_inner();
        self.answer(async |server| {
            Ok(ModelReadyResponse { ready: server.find(&name, &version).is_ok() })
        })
        .await
    }

    async fn server_metadata(
        &self,
        _: Request<ServerMetadataRequest>,
    ) -> Reply<ServerMetadataResponse> {
        self.answer(async |server| Ok(server.metadata())).await
    }

    async fn model_metadata(
        &self,
        request: Request<ModelMetadataRequest>,
    ) -> Reply<ModelMetadataResponse> {
        self.answer(async |server| {
            server.model_metadata(&request.get_ref().name, &request.get_ref().version)
        })
        .await
    }

    async fn model_config(
        &self,
        request: Request<ModelConfigRequest>,
    ) -> Reply<ModelConfigResponse> {
        let ModelConfigRequest { name, version } = request.into_inner();
        self.answer(async |server| {
            Ok(ModelConfigResponse {
                config: Some(server.find(&name, &version)?.config(server.gpus)),
            })
        })
        .await
    }

    async fn model_statistics(
        &self,
        request: Request<ModelStatisticsRequest>,
    ) -> Reply<ModelStatisticsResponse> {
        self.answer(async |server| {
            server.statistics(&request.get_ref().name, &request.get_ref().version)
        })
        .await
    }

    async fn repository_index(
        &self,
        _: Request<RepositoryIndexRequest>,
    ) -> Reply<RepositoryIndexResponse> {
        self.answer(async |server| Ok(server.index())).await
    }

    async fn model_infer(&self, request: Request<ModelInferRequest>) -> Reply<ModelInferResponse> {
        let timeout = request.metadata().get("grpc-timeout").cloned();
        let mut reply =
            self.answer(async |server| server.infer(request.into_inner()).await).await?;
        // Shows what a proxy has left of the client's deadline.
        if let Some(timeout) = timeout {
            reply.metadata_mut().insert("emulator-received-timeout", timeout);
        }
        Ok(reply)
    }

    async fn model_stream_infer(
        &self,
        request: Request<Streaming<ModelInferRequest>>,
    ) -> Reply<BoxStream<ModelStreamInferResponse>> {
        let server = self.0.clone();
        let replies = request
            .into_inner()
            .map_ok(move |request| stream_reply(server.clone(), request))
            .try_buffered(STREAM_DEPTH);
        Ok(Response::new(replies.boxed()))
    }
}

async fn stream_reply(
    server: Arc<Server>,
    request: ModelInferRequest,
) -> Result<ModelStreamInferResponse, tonic::Status> {
    let bare = ModelInferResponse { id: request.id.clone(), ..Default::default() };
    let (mut response, error) =
        match async { server.enter().await.map(|()| server.infer(request))?.await }.await {
            Ok(response) => (response, None),
            Err(status) => (bare, Some(status)),
        };
    // Only requests that ran have the final flag.
    if error.as_ref().is_none_or(|status| status.code == tidegate_protos::Code::INTERNAL) {
        let flag = InferParameter { parameter_choice: Some(ParameterChoice::BoolParam(true)) };
        response.parameters.insert("triton_final_response".into(), flag);
    }
    Ok(ModelStreamInferResponse {
        error_message: error.map(|status| status.message).unwrap_or_default(),
        infer_response: Some(response),
    })
}
